"""The usual join on write on the CPU: a kernel takes the steps in, and another lets them wait.

It serves any readers, and gives what `Staged.join` gives. Steps that need more go that way: those
that must be converted, masked or refused, that carry priorities, or that close very many windows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, from_numpy

from rlblocks.engine.fused import MOST_ROWS
from rlblocks.table.store import Store
from rlblocks.time.direct import Offer
from rlblocks.time.staged import Staged
from rlblocks.time.waiting import ENDED, POSITION

_INT = np.dtype(np.int64)
_CHECKED_REWARDS = torch.float32, torch.float64


class FusedJoin:
    def __init__(self, store: Store, joiner: Staged) -> None:
        self._store, self._joiner, self._streams = store, joiner, joiner.streams
        self._plan: Any = None
        self._steps: Any = None  # the waiting ones, which the plan points into
        self._arrays = joiner.streams.arrays

    def _renew(self) -> None:
        store, joiner, waiting, plan = self._store, self._joiner, self._joiner.waiting, None
        assert waiting is not None
        joiner.reserve(1)
        steps, arrays, name = waiting.steps, self._streams.arrays, joiner.time.reward
        reward = (
            steps.fields[name].dtype if joiner.checks_rewards and name in steps.fields else None
        )
        may_be_infinite = reward is not None and (reward.is_floating_point or reward.is_complex)
        if (
            steps.storage.all_tensors
            and all(steps.fields[flag].nbytes == 1 for flag in joiner.flags)
            and (reward in _CHECKED_REWARDS or not may_be_infinite)
        ):
            room = min(steps.storage.count - waiting.base, MOST_ROWS)
            rows: Any = steps.storage, steps.fields, joiner.flags, {}, []
            streams = arrays["newest"], arrays["length"], self._streams.count
            plan = store.kernels.JoinPlan(
                store.ledger,
                store.kernels.WritePlan(store.ledger, None, *rows, *streams, room),
                steps.storage,
                waiting.base,
                waiting.depth,
                joiner.reach,
                [POSITION, ENDED, *store.columns],
                arrays["newest"] if joiner.last_flags else None,
                name if may_be_infinite else None,
                min(joiner.windows_at_once, room * joiner.reach.width, MOST_ROWS),
            )
        self._plan, self._steps, self._arrays = plan, steps, arrays

    def receive(self, data: dict[Any, Any], single: bool, streams: Any) -> tuple[int, int] | None:
        """Takes steps in, which changes nothing that waits; `None` if they need `Staged.join`."""
        waiting = self._joiner.waiting
        assert waiting is not None
        if self._steps is not waiting.steps or self._arrays is not self._streams.arrays:
            self._renew()
        plan = self._plan
        counts = plan and plan.receive(plan.address, id(data), single, id(streams))
        return counts if counts and counts[0] else None

    def join(self, counts: tuple[int, int], single: bool) -> Offer:
        """`counts` are what `receive` has just returned."""
        plan, (count, found) = self._plan, counts
        step_ids: Any = None if single else from_numpy(np.empty(count, _INT))
        places = plan.windows(found) if found else None

        def remember(ids: Tensor) -> None:
            places_at = 0 if places is None else places.data_ptr()
            out_at = 0 if step_ids is None else step_ids.data_ptr()
            plan.remember(plan.address, ids.data_ptr(), places_at, found, out_at)

        rows = None if places is None else self._joiner.rows_at(places)
        return Offer(rows, None, 0, None, remember, None if single else lambda _: step_ids)
