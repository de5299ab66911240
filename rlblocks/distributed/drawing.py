"""One batch from all shards, with the chances and weights that one buffer would give."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from rlblocks import routing
from rlblocks.batch import Batch
from rlblocks.distributed.cluster import Deadline
from rlblocks.distributed.shard import Draw, Status
from rlblocks.distributed.union import Plan, Pool, Source
from rlblocks.distributed.wire import pack, unpack

_MOST_PLANS = 8  # for one batch

Ask = Callable[[Plan | None], dict[int, Status]]  # the statuses, once a shard has rows


class Drawer:
    """`obstacle` says why a sampler of the user's acts within each shard, once that is known."""

    def __init__(
        self, actors: Sequence[Any], has_other_sampler: bool, seed: int | None, ragged: Any
    ) -> None:
        self._actors, self._has_other_sampler, self._ragged = actors, has_other_sampler, ragged
        self._allot = routing.Allotter(seed)
        self._random = np.random.default_rng(self._allot.seed % 2**64)
        self.forget()

    def forget(self) -> None:
        """For a sampler whose settings have changed."""
        self._plan = Plan({})
        self.obstacle: str | None = None

    def joined(self, batches: dict[str, Batch]) -> Batch:
        """Of batches as shards send them."""
        if self._ragged:
            return routing.join(routing.aligned(unpack(batches), self._ragged))
        return unpack(routing.join(batches))

    def __call__(self, size: int, ask: Ask, deadline: Deadline) -> Batch:
        obstacle = self.obstacle
        if self._has_other_sampler and obstacle is None:
            found = self._over_all(size, ask, deadline)
            if isinstance(found, Batch):
                return found
            obstacle = found
        batch = self._by_shard(size, ask, deadline)
        self.obstacle = obstacle  # only now, as a sampler that fails here too has a fault
        return batch[torch.from_numpy(self._random.permutation(size))]

    def _by_shard(self, size: int, ask: Ask, deadline: Deadline) -> Batch:
        while True:
            statuses = ask(None)
            counts = self._allot(size, [status.mass for status in statuses.values()])
            parts = zip(statuses, counts, strict=True)
            calls = {i: self._actors[i].sample.remote(count) for i, count in parts if count}
            draws = deadline.answers(calls)
            if all(draws.get(i) for i in calls):
                batch = self.joined({f"shard {i}": draw.batch for i, draw in draws.items()})
                return _weighed(batch, draws, statuses)
            deadline.pause("a batch that no shard dies during")

    def _over_all(self, size: int, ask: Ask, deadline: Deadline) -> Batch | str:
        """The batch that one shard's sampler chooses from a pool, or why it cannot."""
        plan, seed, plans = self._plan, int(self._random.integers(2**63)), 0
        while plans < _MOST_PLANS:
            statuses, choice = ask(plan), None
            if pooled := self._pooled(plan, statuses, deadline):
                batch, values = pooled
                lender = next(i for i, status in statuses.items() if status.drawable)
                pool = Pool(plan, values, _summed(statuses), seed)
                call = self._actors[lender].choose.remote(size, pool)
                choice = deadline.answers({lender: call}).get(lender)
            if choice is None:
                deadline.pause("a batch that no shard dies during")
            elif choice.obstacle is not None:
                return str(choice.obstacle)
            elif choice.rows is not None:
                # A row to spare, as a share of a batch may be rounded up next time.
                draws = {source: count + 1 for source, count in choice.asked.draws.items()}
                self._plan = choice.asked._replace(draws=draws)
                chosen = batch[torch.tensor(choice.rows)]
                chosen = routing.aligned({"": chosen}, self._ragged)[""]
                return Batch(chosen.fields, chosen.ids, torch.tensor(choice.weights))
            else:
                plan, plans = plan | choice.asked, plans + 1
        return "it asks for other draws at each call"

    def _pooled(
        self, plan: Plan, statuses: dict[int, Status], deadline: Deadline
    ) -> tuple[Any, dict[Any, Any]] | None:
        """The pool's rows and values; `None` if a shard died."""
        shares = {settings: _shares(statuses, settings) for settings in (None, *plan.indexes)}
        asked: list[tuple[int, Source, int]] = []
        order: list[int] = []
        for source, count in plan.draws.items():
            chances = list(shares[source[0]].values())
            split: Any = self._allot if source[1] else self._random.multinomial
            parts = zip(statuses, split(count, chances), strict=True)
            asked += [(i, source, int(part)) for i, part in parts if part]
            order += (len(order) + self._random.permutation(count)).tolist()
        if not asked:
            return None, {}
        calls = {n: self._actors[i].draw.remote(plan, *part) for n, (i, *part) in enumerate(asked)}
        answers, rows, pooled = deadline.answers(calls), {}, {}
        if not all(answers.get(n) for n in calls):
            return None
        for n, (batch, values) in answers.items():
            shard = asked[n][0]
            for settings in plan.indexes:
                key = settings, "probabilities"
                values[key] = values[key] * shares[settings][shard]
            name = f"shard {shard}, draw {n}"
            rows[name], pooled[name] = batch, Batch(values, batch.ids, batch.weights)
        shuffle = torch.tensor(order)
        return self.joined(rows)[shuffle], pack(unpack(routing.join(pooled))[shuffle].fields)


def _shares(statuses: dict[int, Status], settings: Any) -> dict[int, float]:
    """Each shard's part of an index's mass; of the rows, if there is no index or no mass."""
    masses = {i: status.totals.get((settings, "total"), 0.0) for i, status in statuses.items()}
    if not any(masses.values()):
        masses = {i: status.drawable for i, status in statuses.items()}
    return {i: mass / sum(masses.values()) for i, mass in masses.items()}


def _summed(statuses: dict[int, Status]) -> dict[Any, float]:
    totals = [status.totals for status in statuses.values()]
    return {
        key: (min if key[-1] == "least" else sum)(each[key] for each in totals) for key in totals[0]
    }


def _weighed(batch: Batch, draws: dict[int, Draw], statuses: dict[int, Status]) -> Batch:
    """Weights come from the chances that the rows really had, even if masses changed meanwhile."""
    if all(draw.chances is not None for draw in draws.values()):
        # Probabilities times the set's mass, which cancels.
        masses = np.concatenate([statuses[i].mass * draw.chances for i, draw in draws.items()])
        least = min(masses.min(), *(status.least for status in statuses.values()))
        weights = torch.from_numpy((least / masses) ** next(iter(draws.values())).beta).float()
    else:
        largest, given = np.max([draw.peaks for draw in draws.values()], axis=0).tolist()
        weights = batch.weights * (given / largest if largest else 1.0)
    return Batch(batch.fields, batch.ids, weights)
