"""A set's checkpoint: a folder with one file a shard, and a manifest that lists them."""

import contextlib
import secrets
from collections.abc import Iterator
from pathlib import Path

from rlblocks.checkpoint.file import CheckpointError, open_state, write_state

NAME = "manifest"


def read(folder: Path) -> tuple[list[str], list[int]]:
    """The shards' files, and for each a bound on the ids that it had handed out."""
    with open_state(folder / NAME) as state:
        entries = state.get("shards") if isinstance(state, dict) else None
        if not isinstance(entries, list) or not all(map(_is_entry, entries)):
            raise CheckpointError(f"{folder / NAME} is not the manifest of a set of shards")
        return [str(folder / name) for name, _ in entries], [bound for _, bound in entries]


def _is_entry(entry: object) -> bool:
    match entry:
        case [str(name), int(bound)]:
            return name.startswith("shard-") and Path(name).name == name and bound >= 0
    return False


def write(folder: Path, files: list[str], reserved: list[int]) -> None:
    if missing := [file for file in files if not Path(file).exists()]:
        raise OSError(
            f"a shard wrote {missing[0]}, but it is not here: all nodes must share {folder}"
        )
    entries = [[Path(file).name, bound] for file, bound in zip(files, reserved, strict=True)]
    write_state(folder / NAME, {"shards": entries})


@contextlib.contextmanager
def new_files(folder: Path, count: int) -> Iterator[list[str]]:
    """Fresh names for a save. Afterwards, of these and the last save's only the listed remain."""
    folder.mkdir(parents=True, exist_ok=True)
    token = secrets.token_hex(8)
    earlier, files = _listed(folder), [str(folder / f"shard-{i}-{token}") for i in range(count)]
    try:
        yield files
    finally:
        for file in {*earlier, *files} - _listed(folder):
            Path(file).unlink(missing_ok=True)


def _listed(folder: Path) -> set[str]:
    try:
        return set(read(folder)[0])
    except (FileNotFoundError, CheckpointError):
        return set()
