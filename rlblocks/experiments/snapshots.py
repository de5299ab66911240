"""The file from which an interrupted run goes on."""

import pickle
from pathlib import Path
from typing import Any

import cloudpickle  # comes with Gymnasium
import torch

from rlblocks.checkpoint.atomic import replace_atomically


class Snapshots:
    """Keeps the latest state of a run at `path`; without one, nowhere.

    A run whose agent or buffer cannot be pickled has none, and starts again to the same numbers.
    """

    def __init__(self, path: Path | None) -> None:
        self._path = path

    def save(self, state: Any) -> None:
        if self._path is None:
            return
        self._path.parent.mkdir(exist_ok=True)
        try:
            with replace_atomically(self._path) as file:
                # Unlike plain pickle, torch keeps tensors that share memory sharing it.
                torch.save(state, file, pickle_module=cloudpickle, pickle_protocol=4)
        except (pickle.PicklingError, TypeError, ValueError, RecursionError, RuntimeError):
            self._path = None

    def load(self) -> Any:
        """The saved state, or None."""
        if self._path is None or not self._path.exists():
            return None
        try:
            return torch.load(self._path, weights_only=False)
        except Exception:  # Unpickling runs users' code, and starting again is always right.
            return None
