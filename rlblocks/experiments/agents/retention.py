"""What the built-in agents can do against forgetting, beyond replaying transitions."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rlblocks.experiments.agents.batches import Transitions, find_field
from rlblocks.experiments.names import import_callable, number, unknown
from rlblocks.learning import EWC, agem_project

_DELAY = 200
_FROZEN = -1
_FISHER_SAMPLES = 256
_REFERENCE_ROWS = 256  # what A-GEM keeps of each stage
_REFERENCE_BATCH = 64


class Anchors:
    """Keeps a network's outputs in the field "anchor", for a loss to pull the network toward.

    A transition's anchor starts to hold `_DELAY` steps after it was last seen, since holding the
    newest ones would keep the agent from changing what it does now. Each replay then moves it the
    share `rate` of the way to the present outputs, or a poor early one would hold the network back
    for ever. If `frozen_strength` is above 0, a stage's end sets the anchors of its transitions
    once and for all, and gives them that strength.
    """

    def __init__(self, strength: float, rate: float, frozen_strength: float) -> None:
        self._strength = number(strength, "anchor", 0, math.inf)
        self._rate = number(rate, "anchor_rate", 0, 1)
        self._frozen_strength = number(frozen_strength, "frozen_anchor", 0, math.inf)
        self._steps = 0

    def __bool__(self) -> bool:
        return bool(self._strength or self._frozen_strength)

    def fields(self, outputs: Tensor) -> dict[str, Any]:
        """What to store with the next transition, given the network's `outputs` `[1, size]`."""
        self._steps += 1
        return {"anchor": outputs[0].cpu().numpy(), "anchor_from": self._steps + _DELAY}

    def terms(self, rows: Transitions) -> tuple[Tensor, Tensor]:
        """`[rows]` each: the weight of the distance from the anchor, and how far that moves."""
        start = rows.vector("anchor_from")
        frozen, waits = start == _FROZEN, start > self._steps
        strengths = torch.where(frozen, self._frozen_strength, self._strength).masked_fill_(
            waits, 0
        )
        rates = torch.where(waits, 1.0, self._rate).masked_fill_(frozen, 0)
        return strengths * rows.weights(), rates

    def freeze(self, buffer: Any, outputs: Callable[[Any], Tensor]) -> None:
        """Ends a stage. `outputs` maps a batch to the network's outputs `[rows, size]`."""
        if not (self._frozen_strength and self._steps):
            return
        held = buffer.contents()
        start = find_field(held, "anchor_from")
        fresh = start != _FROZEN
        anchors, marks = outputs(held).to(fresh.device)[fresh], start[fresh].fill_(_FROZEN)
        buffer.update_items(
            find_field(held, "ids")[fresh], {"anchor": anchors, "anchor_from": marks}
        )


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
        self._ewc = EWC(model, number(ewc_strength, "ewc_strength", 0, math.inf))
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


def loss_function(extra_loss: Any) -> Callable[[Any, Any], Tensor] | None:
    """The option `extra_loss`, which a file gives as "module:function"."""
    if isinstance(extra_loss, str) and ":" in extra_loss:
        return import_callable(extra_loss)
    if not (extra_loss is None or callable(extra_loss)):
        raise ValueError(f"extra_loss must be a function or 'module:function', got {extra_loss!r}")
    return extra_loss
