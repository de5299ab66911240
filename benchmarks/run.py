"""One run's settings: which cells and contenders it takes, and how it times them."""

import gc
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from functools import partial
from importlib import import_module
from time import process_time
from types import ModuleType
from typing import Any, TypeVar

from benchmarks import environment, timing
from benchmarks.agents import Agent, Goals
from benchmarks.contenders import Unable
from benchmarks.environment import PEERS
from benchmarks.timing import Clock, Spread, figure
from benchmarks.workloads import WORKLOADS, Step, Workload

OURS = "rlblocks"
Row = dict[str, Any]
W = TypeVar("W", Workload, Agent, Goals)


@dataclass
class Run:
    contenders: list[str]  # "rlblocks", or keys of PEERS
    patterns: list[str] = field(default_factory=lambda: ["*"])
    rounds: int = 15
    turn: float = 0.02  # seconds
    clock: Clock = process_time
    max_capacity: int = sys.maxsize
    skipped: dict[str, str] = field(default_factory=dict)  # peer -> why

    def wants(self, cell: str) -> bool:
        return any(fnmatch(cell.lower(), pattern.lower()) for pattern in self.patterns)

    def workload(self, name: str, **changes: Any) -> Workload:
        return self.fitted(replace(WORKLOADS[name], **changes))

    def fitted(self, workload: W) -> W:
        most = max(self.max_capacity, 16 * getattr(workload, "streams", 1))
        return replace(workload, capacity=min(workload.capacity, most))

    def libraries(self, *only: str) -> dict[str, ModuleType]:
        """The module of each contender that works, by title; of the peers, `only` if given."""
        modules = {}
        for name in self.contenders:
            if name == OURS:
                modules[OURS] = import_module("benchmarks.contenders.ours")
            elif (not only or name in only) and (module := self._peer(name)):
                modules[PEERS[name].title] = module
        return modules

    def builders(self, kind: str, *arguments: Any, only: tuple[str, ...] = ()) -> dict[str, Any]:
        """A builder of this kind of step for each contender that has one."""
        return {
            title: partial(getattr(module, kind), *arguments)
            for title, module in self.libraries(*only).items()
            if hasattr(module, kind)
        }

    def race(
        self, builders: Mapping[str, Callable[[], Step]], patience: int = 1
    ) -> dict[str, Spread]:
        """Builds each step and times them; `patience` multiplies the rounds."""
        steps = {}
        for name, build in builders.items():
            with suppress(Unable):
                steps[name] = build()
        times = self.time(steps, patience)
        if len(steps) > 2:  # some peers' buffers are reference cycles of hundreds of megabytes
            del steps
            gc.collect()
        return times

    def time(self, steps: Mapping[str, Step], patience: int = 1) -> dict[str, Spread]:
        return timing.race(steps, self.rounds * patience, self.turn, self.clock)

    def _peer(self, name: str) -> ModuleType | None:
        title = PEERS[name].title
        if title not in self.skipped:
            try:
                return import_module(f"benchmarks.contenders.{name}")
            except Exception as error:  # a broken install can raise anything
                reason = environment.install_failure(name) or f"{type(error).__name__}: {error}"
                self.skipped[title] = reason
        return None


def speed_up(times: Mapping[str, Spread], ours: str = OURS) -> Row:
    """A cell with the speed-up over the fastest of the others, if both sides ran."""
    others = sorted(
        (title for title in times if title != ours), key=lambda title: times[title].median
    )
    return {"Speed-up": ratio(times, others[0], ours)} if others and ours in times else {}


def ratio(times: Mapping[str, Spread], above: str, below: str) -> str:
    return f"{figure(times[above].median / times[below].median)}x"
