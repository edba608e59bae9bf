"""Ledgers on disk, and what an evaluation may claim of its prompts."""

import json
import shutil
from pathlib import Path

import pytest

from prefloop.data.errors import UserError
from prefloop.data.records import Prompt
from prefloop.pipeline.gvf.digits import form_of
from prefloop.pipeline.gvf.ledger import Duel, Ledger, Replies
from prefloop.pipeline.gvf.prompts import EvalPrompts
from prefloop.pipeline.gvf.terminal import as_text

STORED = Path(__file__).parents[2] / "stored" / "1" / "run"


def test_a_first_format_ledger_opens_whole_and_is_never_written(tmp_path):
    original = Path(shutil.copy(STORED / "evaluate" / "ledger.json", tmp_path))
    text = original.read_text()
    saved = json.loads(text)
    other = Ledger.open(tmp_path, "other", "other", samples=16, budget=12)
    other.save(tmp_path)
    Ledger.open(tmp_path, "new", saved["key"], samples=16, budget=12).save(tmp_path)
    assert other.batches == [] and original.read_text() == text

    ledger = Ledger.open(tmp_path, "new", "", samples=16, budget=12).model_dump(mode="json")
    assert ledger["rounds"] == [part.pop("round") for part in saved["batches"] + saved["duels"]][:1] == [-1]
    saved["batches"][0]["propensities"] = saved["batches"][0].pop("chances")
    assert all(ledger[field] == saved[field] for field in saved.keys() - {"format", "key"})


@pytest.mark.parametrize(
    "text", ["", "[]", '{"format": 2}', '{"format": 3}', '{"format": 2, "key": "k", "plan": 1}']
)
def test_a_damaged_ledger_is_named(tmp_path, text):
    (tmp_path / "ledger-k-8-8.json").write_text(text)
    with pytest.raises(UserError, match=r"ledger-k-8-8\.json"):
        Ledger.open(tmp_path, "k", "", samples=8, budget=8)


def test_an_early_stop_saves_its_part_of_the_reserve_unless_that_is_spent():
    ledger = Ledger.planned(samples=256, budget=160)
    assert [ledger.reserves(looks) for looks in (1, 2, 3)] == [[10, 32], [21, 32], [32]]
    replies = Replies(prompts=[], texts=[], signals={})
    ledger.duels.append(Duel(candidate="a", after=replies, before=replies, judged=20, labels=20))
    assert ledger.reserves(1) == [20, 32]


def test_a_stored_evaluation_prints_and_names_stay_text():
    found = json.loads((STORED / "evaluation.json").read_text())
    name = found["candidates"][1]["name"] = "[/bold] :smile: " + "x" * 200
    heading, start, other, *_ = as_text(found).splitlines()
    assert start.split()[:5] == ["start", "*", "4.93", "[3.55,", "6.31]"]
    assert other.startswith(name) and other.index("4.93") == heading.index("judge (score)")


@pytest.mark.parametrize(
    ("low", "high", "form"),
    [(3, 40, ".2f"), (0.4, 0.5, ".2f"), (0.997, 0.999, ".4f"), (0, 0, ".2f"), (6.437751, 6.437752, ".2f")],
)
def test_figures_have_the_decimals_that_their_intervals_need(low, high, form):
    found = {"candidates": [{"values": {"c": {"low": low, "high": high}}}, {"values": {}}]}
    assert form_of(found, "c") == form


@pytest.mark.parametrize(("used", "held_out"), [("a", True), ("ab", None), ("abc", False)])
def test_prompts_are_held_out_only_where_that_is_known(used, held_out):
    prompts = EvalPrompts([Prompt(text) for text in "abc"], unseen={"a"}, seen={"c"})
    assert prompts.held_out(map(Prompt, used)) is held_out
