"""Blocks as users write them, with public names alone."""

import dataclasses

import torch

import rlblocks as rl


def anywhere(rows, table):
    """Rejects a row now and then."""
    return (rows.random() * (table.capacity + 2)).long().sub(2).clamp(min=-1)


class Scattering(rl.FIFO):
    """Inherits a claim to keep the order, and breaks it for a fifth of the rows."""

    def __call__(self, rows, table):
        luck = rows.random() * 5
        return torch.where(luck < 1, (luck * table.capacity).long(), super().__call__(rows, table))


def by_surprise(batch_size, table):
    mass = table.weighted("surprise", alpha=0.6, eps=1e-6)
    slots = mass.draw(batch_size)
    weights = mass.probabilities(slots) ** -0.4
    return slots, weights / weights.max()


def uniform(batch_size, table):
    return table.random_slots(batch_size), None


class PreviousAction:
    before, after = 1, 0

    def __call__(self, window):
        return {"previous_action": window["action"][:, 0] * window.real[:, 0]}


@dataclasses.dataclass
class Reads:
    function: object
    before: int = 1
    after: int = 1

    def __call__(self, window):
        return self.function(window)
