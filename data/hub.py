"""Datasets: a folder saved by `datasets`, a folder of data files, or a name on the Hub.

Any of them may end in `:SPLIT`, and the last two in `:CONFIG:SPLIT`.
"""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import xxhash

from .errors import UserError
from .progress import say
from .rows import Row

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIX = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|xlsx|gz|db)$", re.IGNORECASE)


def is_file(path: Path) -> bool:
    """Pipes count."""
    return os.path.exists(path) and not path.is_dir()  # noqa: PTH110 (Path.exists raises on a long name)


def source_digest(source: str) -> str:
    """A hash of a file's or folder's content, or a Hub dataset's revision."""
    path = Path(source).expanduser()
    if is_file(path):
        return _hash([path])
    name, config, split = _parts(source)
    if (folder := Path(name)).is_dir():
        files = (file for file in sorted(folder.rglob("*")) if file.is_file())
        revision = _hash(file for file in files if not _is_cache(file.relative_to(folder)))
    else:
        revision = _builder(source, name, config).hash
    return ":".join(filter(None, [revision, config, split]))


def dataset_rows(source: str) -> Iterator[Row]:
    name, config, split = _parts(source)
    import datasets

    try:
        if any((Path(name) / marker).is_file() for marker in ("state.json", "dataset_dict.json")):
            dataset: Any = datasets.load_from_disk(name)
            if isinstance(dataset, dict):
                dataset = dataset[_pick(source, list(map(str, dataset)), split)]
        else:
            builder = _builder(source, name, config)
            builder.download_and_prepare()
            dataset = builder.as_dataset(_pick(source, list(builder.info.splits), split))
    except (OSError, ValueError, datasets.exceptions.DatasetsError) as error:
        raise _unreadable(source, error) from None
    for number, cells in enumerate(dataset.with_format(None), 1):
        yield Row(source, number, cells)


def _parts(source: str) -> tuple[str, str | None, str | None]:
    """Name, config and split. What looks like a mistyped path is never sent to the Hub."""
    name, *rest = [source] if os.path.isdir(source) else source.split(":", 2)  # noqa: PTH112
    name = str(Path(name).expanduser())
    if not os.path.isdir(name) and (not _HUB_NAME.fullmatch(name) or _FILE_SUFFIX.search(name)):  # noqa: PTH112
        raise UserError(f"{source}: no such file or folder")
    config, split = [None, None, *rest][-2:]
    return name, config, split


def _builder(source: str, name: str, config: str | None) -> Any:
    import datasets

    try:
        return datasets.load_dataset_builder(name, config)
    except Exception as error:  # the Hub's client passes on its transport's errors, of any class
        raise _unreadable(source, error) from None


def _pick(source: str, splits: list[str], wanted: str | None) -> str:
    split = wanted or (splits[0] if len(splits) == 1 else "train")
    if split not in splits:
        raise UserError(f"{source}: no split {split!r}; end the name in one of :{', :'.join(splits)}")
    if not wanted and len(splits) > 1:
        say(f"{source}: reading the train split; for another, end the name in one of :{', :'.join(splits)}")
    return split


def _unreadable(source: str, error: Exception) -> UserError:
    cause = " ".join(str(error.__cause__ or error).split())[:300]
    return UserError(f"{source}: neither a file nor a dataset that can be loaded ({cause})")


def _is_cache(path: Path) -> bool:
    return any(part.startswith((".", "cache-")) for part in path.parts)


def _hash(files: Iterable[Path]) -> str:
    hasher = xxhash.xxh3_128()
    for file in files:
        try:
            with file.open("rb") as stream:
                while block := stream.read(2**22):
                    hasher.update(block)
        except OSError as error:
            raise UserError(f"{file}: cannot be read: {error.strerror}") from None
    return hasher.hexdigest()
