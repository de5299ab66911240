"""What the built-in agents can do against forgetting, beyond replaying transitions."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlblocks.checks import real_number
from rlblocks.experiments.agents.batches import Transitions, find_field
from rlblocks.experiments.names import unknown
from rlblocks.learning import EWC, agem_project, novelty

Outputs = Callable[[Any], Tensor]  # from observations `[n, ...]` to `[n, size]`, without gradient

_DELAY = 200
_LOOSE = 0.25  # The TD error can overrule an anchor of this weight, while drift cannot.
_FROZEN_AT_ONCE = 1024
_NEW_COMPARED, _OLD_COMPARED = 256, 4096  # observations, at most
_FISHER_SAMPLES = 256
_REFERENCE_ROWS = 256  # what A-GEM keeps of each stage
_REFERENCE_BATCH = 64


class Anchors:
    """Keeps a network's `size` outputs in the field "anchor", for a loss to pull it toward.

    With `frozen_strength`, a stage's end sets the anchors of its task's transitions, which hold
    until it is released. With `strength` the others hold too, and no boundaries are needed.
    Such an anchor starts to hold `_DELAY` steps after it was stored, so that the agent stays free
    to change what it does now. Each replay then moves it the share `rate` of the way to the
    present outputs, or a poor early one would hold the network back for ever.

    The field "anchor_from" has the step at which an anchor starts to hold; once frozen, ~task.
    """

    def __init__(self, size: int, strength: float, rate: float, frozen_strength: float) -> None:
        self._size, self._strength = size, real_number("anchor", strength)
        self._rate = real_number("anchor_rate", rate, 0, 1)
        self._frozen_strength = real_number("frozen_anchor", frozen_strength)
        self._steps, self._released = 0, list[int]()  # the tasks that are being learned

    def __bool__(self) -> bool:
        return bool(self._strength or self._frozen_strength)

    def fields(self, obs: np.ndarray, batched: bool, outputs: Outputs) -> dict[str, Any]:
        """What to store with the transition from `obs`, or with those of a batch."""
        if not self:
            return {}
        obs = obs if batched else obs[None]
        self._steps += len(obs)
        unused = np.zeros((len(obs), self._size), np.float32)
        anchors = outputs(obs).cpu().numpy() if self._strength else unused
        fields = {"anchor": anchors, "anchor_from": np.full(len(obs), self._steps + _DELAY)}
        return fields if batched else {name: values[0] for name, values in fields.items()}

    def frozen(self, rows: Transitions) -> Tensor:
        """bool `[rows]`: which are of a task that is not released."""
        start = rows.vector("anchor_from")
        frozen = start < 0
        for task in self._released:
            frozen &= start != ~task
        return frozen

    def unfrozen(self, rows: Transitions) -> Tensor | slice:
        """An index of the others."""
        return (~self.frozen(rows)).nonzero()[:, 0] if self._frozen_strength else slice(None)

    def strengths(self, rows: Transitions) -> Tensor:
        """`[rows]`: the weight of each distance from an anchor."""
        start = rows.vector("anchor_from")
        moving = self._strength * (start <= self._steps)
        for task in self._released[1:]:
            moving = moving + _LOOSE * (start == ~task)
        return moving.masked_fill(self.frozen(rows), self._frozen_strength) * rows.weights()

    def lessons(self, rows: Transitions, outputs: Tensor) -> Tensor:
        """`[rows, size]`: the frozen anchors, and `outputs` for the other rows."""
        return torch.where(self.frozen(rows)[:, None], rows["anchor"], outputs.detach())

    def novelties(self, buffer: Any) -> dict[int, float]:
        """By frozen task, that of this stage's observations; none if `buffer` holds too few."""
        held = buffer.contents()
        obs, start = (torch.as_tensor(find_field(held, name)) for name in ("obs", "anchor_from"))

        def some(chosen: Tensor, most: int) -> Tensor:
            places = chosen.nonzero()[:, 0]
            return obs[places[:: len(places) // most + 1]]

        new, tasks = some(start >= 0, _NEW_COMPARED), (~start[start < 0]).unique().tolist()
        return {
            task: float(novelty(new, some(start == ~task, _OLD_COMPARED)))
            for task in tasks
            if task not in self._released and len(new) > 1
        }

    def feedback(self, rows: Transitions, outputs: Tensor, errors: Tensor) -> Any:
        """What `learn` returns: the TD errors, with the anchors if they move."""
        if not self._strength:
            return errors
        rates = torch.where(rows.vector("anchor_from") > self._steps, 1.0, self._rate)
        rates = rates.masked_fill(self.frozen(rows), 0)[:, None]
        return {"surprise": errors.abs(), "anchor": rows["anchor"].lerp(outputs, rates)}

    def release(self, *tasks: int) -> None:
        """For this stage, lifts the first task's frozen anchors, and loosens the others'."""
        self._released += tasks

    def freeze(self, task: int, buffer: Any, outputs: Outputs) -> None:
        """Sets the anchors of this stage's transitions, and anew those of the released tasks."""
        released, self._released = [task, *self._released], []
        if not (self._frozen_strength and self._steps):
            return
        held = buffer.contents()
        obs, ids, start = (
            torch.as_tensor(find_field(held, name)) for name in ("obs", "ids", "anchor_from")
        )
        due = (start >= 0) | torch.isin(~start, start.new_tensor(released))
        marks = start.masked_fill(start >= 0, ~task)
        for part in due.nonzero()[:, 0].split(_FROZEN_AT_ONCE):
            if len(part):
                anchors = outputs(obs[part]).to(ids.device)
                buffer.update_items(ids[part], {"anchor": anchors, "anchor_from": marks[part]})


class Consolidation:
    """EWC or A-GEM for `model`, or neither. Both learn of a task from the buffer at its end.

    `log_likelihoods` maps a batch to one scalar for each transition, for EWC. `loss` maps a batch
    to the agent's loss on it, for A-GEM.
    """

    def __init__(
        self,
        kind: str | None,
        ewc_strength: float,
        model: nn.Module,
        log_likelihoods: Callable[[Any], Iterator[Tensor]],
        loss: Callable[[Any], Tensor],
        seed: int,
    ) -> None:
        if kind not in (None, "ewc", "agem"):
            raise unknown("consolidate", str(kind), ["ewc", "agem"])
        self._kind, self._model, self._stages = kind, model, 0
        self._log_likelihoods, self._loss = log_likelihoods, loss
        self._ewc = EWC(model, real_number("ewc_strength", ewc_strength))
        self._references: dict[str, Tensor] = {}
        self._random = np.random.default_rng([seed, 1])

    def end_stage(self, buffer: Any) -> None:
        if self._kind is None or (hasattr(buffer, "can_sample") and not buffer.can_sample(1)):
            return
        self._stages += 1
        if self._kind == "ewc":
            self._ewc.consolidate(self._log_likelihoods(buffer.sample(_FISHER_SAMPLES)))
            return
        batch = buffer.sample(_REFERENCE_ROWS)
        for name in ("obs", "action", "reward", "next_obs", "terminated", "discount"):
            if (value := find_field(batch, name)) is not None:
                value = torch.as_tensor(value)
                self._references[name] = torch.cat([self._references.get(name, value[:0]), value])

    def adjust_gradient(self) -> None:
        """To be called between the backward pass and the optimizer's step."""
        if self._stages and self._kind == "ewc":
            self._ewc.penalty().backward()
        elif self._stages:
            picked = self._random.integers(len(self._references["obs"]), size=_REFERENCE_BATCH)
            batch = {name: values[picked] for name, values in self._references.items()}
            agem_project(self._model, self._loss(batch))


def boundary_option(frozen_anchor: float, consolidate: str | None) -> str | None:
    """The option that does nothing unless the agent is told when a stage ends, if any."""
    return "consolidate" if consolidate else "frozen_anchor" if frozen_anchor else None
