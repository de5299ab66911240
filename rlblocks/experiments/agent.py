"""What the runner asks of an agent, and the agents that have a name."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from rlblocks.experiments.agents.dqn import DoubleDQN
from rlblocks.experiments.agents.sac import SAC
from rlblocks.experiments.agents.sb3 import SB3Agent

BUILT_IN_AGENTS = {"double_dqn": DoubleDQN, "sac": SAC, "sb3": SB3Agent}


class Agent(Protocol):
    """Built as `factory(observation_space, action_space, **options)`.

    The factory also gets `seed`, `device`, `total_steps` and `envs` if it names them. With `envs`
    above 1, `explore` and `annotate` take and return batches. An agent may have:

    - `annotate(row)`, which returns more fields to store with a transition;
    - `needed_readers`, a list that its buffer gets as `readers`;
    - `needs_boundaries`, the name of an option that cannot work with hidden boundaries;
    - `start_stage(task, buffer)` and `end_stage(task, buffer)`, where `task` is an index;
    - `update(buffer)` or `update(buffer, batch_size)`, which samples and learns in `learn`'s place.
    """

    def explore(self, obs: np.ndarray, step: int) -> Any:
        """The training action for one observation.

        `step` counts from 0 in each stage, or through the whole run if boundaries are hidden.
        """

    def act(self, obs: np.ndarray) -> Any:
        """The evaluation actions `[n, ...]` for observations `[n, ...]`."""

    def learn(self, batch: Any) -> Tensor | Mapping[str, Any] | None:
        """Takes one update. Returns the TD errors `[batch]`, or values to write back by name."""


def as_array(actions: Any) -> np.ndarray:
    """A batch of actions, in whichever form an agent gave it."""
    return actions.numpy(force=True) if isinstance(actions, Tensor) else np.asarray(actions)
