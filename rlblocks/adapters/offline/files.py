"""Opens what a path names, and turns what it holds into columns."""

import contextlib
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rlblocks.adapters.common import to_numpy
from rlblocks.adapters.observations import declared_part, is_object, object_array
from rlblocks.extras import import_extra

READ_ERRORS = (
    ValueError,
    KeyError,
    OSError,
    RuntimeError,
    EOFError,
    zipfile.BadZipFile,
    zlib.error,
)
"""What numpy, h5py and Minari raise for damaged data."""


@contextlib.contextmanager
def opened(source: Any) -> Iterator[Any]:
    """For a path, an open HDF5 or .npz file, a `MinariDataset` or a list of files."""
    # Minari's own file cannot be read without its spaces, which say what is a JPEG or a tuple.
    if (file := getattr(source, "filename", None)) and (folder := minari_folder(file)):
        source = folder
    if not is_path(source):
        yield source
    elif folder := minari_folder(source):
        with naming_file(source):
            dataset = import_extra("minari", "minari").MinariDataset(folder)
        yield dataset
    elif (path := Path(source).expanduser()).is_dir():
        yield _npz_files(path)
    else:
        with _open(path) as file:
            yield file


def is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


@contextlib.contextmanager
def naming_file(source: Any) -> Iterator[None]:
    """Adds to an error the name of `source`, if that is a path or is open."""
    try:
        yield
    except READ_ERRORS as error:
        file = getattr(source, "zip", None) or getattr(source, "file", None)  # numpy's, or h5py's
        name = source if is_path(source) else getattr(file, "filename", None)
        if not name or str(name) in str(error):
            raise
        raise ValueError(f"{error} (in {name})") from error


@contextlib.contextmanager
def located(where: str, errors: Any = READ_ERRORS) -> Iterator[None]:
    """Says where in a dataset an error arose."""
    try:
        yield
    except errors as error:
        if not where or isinstance(error, MemoryError | ConnectionError):  # not the data's fault
            raise
        raise ValueError(f"{where}: {error}") from error


def minari_folder(path: Any) -> Path | None:
    """The folder with a Minari dataset's files, if `path` is that, its parent or a file in it."""
    path = Path(path).expanduser()
    is_own_file = path.name in ("main_data.hdf5", "metadata.json")
    folders = [path.parent] if is_own_file else [path / "data", path]
    return next((folder for folder in folders if (folder / "metadata.json").is_file()), None)


def _npz_files(folder: Path) -> list[Path]:
    """In the order of the numbers in their names."""
    # Hidden files include the "._name.npz" that macOS leaves beside each file.
    visible = [path for path in folder.iterdir() if not path.name.startswith(".")]
    if not (files := [path for path in visible if path.suffix.lower() == ".npz"]):
        raise ValueError(
            f"{folder} is a folder, and holds no Minari dataset and no .npz file; pass a list of "
            "its files, or load it with its own library and pass the arrays or the episodes"
        )
    return sorted(files, key=lambda path: re.sub(r"\d+", lambda n: n[0].zfill(32), path.name))


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        start = file.read(4)
    try:
        if start == b"PK\x03\x04":
            with zipfile.ZipFile(path) as archive:  # as torch.save also writes
                if all(name.endswith(".npy") for name in archive.namelist()):
                    return np.load(path)
        elif start == b"\x89HDF" or path.suffix.lower() in (".h5", ".hdf5"):
            return import_extra("h5py", "hdf5").File(path, "r")
    except READ_ERRORS as error:
        raise ValueError(f"{path} is damaged or incomplete: {error}") from error
    raise ValueError(
        f"{path} is neither an HDF5 nor an .npz file. A pickle or a file of torch.save can run "
        "code: if you trust it, load it yourself and pass the arrays or the list of episodes"
    )


def entry(group: Mapping[str, Any], key: str) -> Any:
    """`group[key]`, or a dict of the entries named `key/...`."""
    if key not in group:
        parts = [name[len(key) + 1 :] for name in group if str(name).startswith(f"{key}/")]
        return {name: entry(group, f"{key}/{name}") for name in top_names(parts)}
    try:
        return group[key]
    except READ_ERRORS as error:
        pickled = "allow_pickle" in str(error)
        advice = "; if you trust the file, pass np.load(path, allow_pickle=True)" * pickled
        raise ValueError(f"{key!r} cannot be read: {error}{advice}") from error


def top_names(group: Any) -> list[str]:
    return list(dict.fromkeys(str(name).split("/")[0] for name in group))


def as_tree(value: Any, name: str, declared: Any = None) -> Any:
    """Dicts and tuples with an array `[n, ...]` at each leaf. Arrays on disk are left there."""
    if hasattr(value, "to_numpy"):  # pandas, whose slices go by label
        value = value.to_numpy()
    if isinstance(value, np.ndarray) and value.dtype == object and not is_object(declared):
        value = value.tolist()  # np.savez wraps a dict in an array without axes
    if isinstance(value, list) and value and not is_object(declared):
        value = stacked(value, name)
    if keys := getattr(getattr(value, "dtype", None), "names", None):
        value = {key: value[key] for key in keys}
    if isinstance(value, Mapping):
        if not value:
            raise ValueError(f"{name!r} is empty")
        return {
            str(key): as_tree(part, f"{name}/{key}", declared_part(declared, str(key)))
            for key, part in value.items()
        }
    if isinstance(value, tuple):
        parts = enumerate(value)
        return tuple(as_tree(part, f"{name}/{i}", declared_part(declared, i)) for i, part in parts)
    if isinstance(value, list):
        return _array(value, name, is_object(declared))
    if isinstance(value, torch.Tensor):
        return to_numpy(value.float() if value.dtype == torch.bfloat16 else value)
    if not getattr(value, "shape", None):
        raise ValueError(f"{name!r} must have one value for each step, got {str(value)[:60]}")
    return value


def stacked(steps: list[Any], name: str) -> Any:
    """A list of dicts as a dict of lists."""
    if not isinstance(first := steps[0], Mapping):
        return steps
    for row, step in enumerate(steps):
        if not isinstance(step, Mapping) or step.keys() != first.keys():
            raise ValueError(f"row {row} of {name!r} does not have row 0's keys, {list(first)}")
    return {key: [step[key] for step in steps] for key in first}


def _array(steps: list[Any], name: str, whole: bool) -> np.ndarray:
    if whole or (steps and isinstance(steps[0], str | bytes)):
        return object_array(steps)
    with contextlib.suppress(ValueError):
        return np.asarray(steps)
    with contextlib.suppress(ValueError):
        first = np.shape(steps[0])
        odd = next(row for row, step in enumerate(steps) if np.shape(step) != first)
        name = f"row {odd} of {name!r}, which is not shaped as row 0 is,"
    raise ValueError(f"{name} has parts of several shapes; declare it as object in fields=")
