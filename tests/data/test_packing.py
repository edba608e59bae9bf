from hypothesis import given, settings
from hypothesis import strategies as st

from prefloop.data.packing import pack, packed_batches, padded_batches

sequences = st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=12)
quick = settings(derandomize=True, deadline=None, max_examples=60)


def prefixes(rows):
    return {tuple(row[:end]) for row in rows for end in range(1, len(row) + 1)}


@quick
@given(sequences)
def test_each_distinct_prefix_is_one_token_of_the_row(rows):
    packed = pack(rows)
    assert len(packed.ids) == len(prefixes(rows))
    for row, slots in zip(rows, packed.slots):
        assert packed.ids[slots].tolist() == row
        assert packed.positions[slots].tolist() == list(range(len(row)))


@quick
@given(sequences, st.integers(1, 20))
def test_batches_hold_every_sequence_once_and_keep_to_the_budget(rows, budget):
    packed, padded = packed_batches(rows, budget), padded_batches([len(row) for row in rows], budget)
    for batches in (packed, padded):
        assert sorted(index for batch in batches for index in batch) == list(range(len(rows)))
    assert all(len(batch) == 1 or len(prefixes([rows[i] for i in batch])) <= budget for batch in packed)
    assert all(len(batch) == 1 or len(batch) * max(len(rows[i]) for i in batch) <= budget for batch in padded)


def test_packed_batches_are_as_even_as_their_number_allows():
    rows = [[first] * 10 for first in range(6)]
    assert packed_batches(rows, 50) == [[0, 1, 2], [3, 4, 5]]
    assert packed_batches(rows, 60) == [[0, 1, 2, 3, 4, 5]]
