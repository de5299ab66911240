"""An agent that replays a preset picks a sure 0.2 over a chance of 0.1 to get 1."""

import numpy as np
import pytest
import torch

STEPS, ROUNDS = 500, 20
MEMORIES = {
    "fifo": ("fifo", {}),
    "prioritized": ("prioritized", {}),
    "corrected": ("prioritized", {"beta": 1.0}),
    "distinct": ("prioritized", {"beta": 1.0, "replace": False}),
    "reservoir": ("reservoir", {}),
    "dual_memory": ("dual_memory", {}),
    "lifelong": ("lifelong", {}),
    "lifelong by count": ("lifelong", {"alpha": 1.0}),
    "task_balanced": ("task_balanced", {"by": "task"}),
    "coverage": ("coverage", {}),
    "slices": ("slices", {"length": 2, "ends": "cross"}),
    "prioritized_slices": ("prioritized_slices", {"length": 1}),
    "reservoir_slices": ("reservoir_slices", {"length": 2, "ends": "cross"}),
}


def pulls(random):
    action, nowhere = random.integers(2, size=STEPS), np.zeros((STEPS, 1), "f")
    reward = np.where(action == 0, random.random(STEPS) < 0.1, 0.2)
    flags = {"terminated": action >= 0, "truncated": action < 0}
    rows = {"obs": nowhere, "action": action, "reward": reward, "next_obs": nowhere}
    return rows | flags | {"task": np.zeros(STEPS, int)}


@pytest.mark.parametrize("memory", MEMORIES)
def test_the_better_arm_is_learnt(kit, memory):
    name, options = MEMORIES[memory]
    random, buffer = np.random.default_rng(0), kit.preset(name, 2000, **options)
    values, history = torch.zeros(2), []
    for step in range(3 * ROUNDS):
        if step % 3 == 0:
            buffer.extend(pulls(random))
        batch = buffer.sample(256)
        action = batch.action.view(256, -1)
        errors, weights = batch.reward.view(256, -1) - values[action], batch.weights[:, None]
        slope = torch.zeros(2).index_add(0, action.ravel(), (weights * errors).ravel())
        values = values + slope / weights.expand_as(errors).sum()
        history.append(values)
        if "surprise" in buffer.columns:
            buffer.update_items(batch.ids, {"surprise": errors.abs().view(batch.ids.shape)})
    risky, sure = torch.stack(history[ROUNDS:]).mean(0).tolist()
    assert risky < sure == pytest.approx(0.2, abs=0.01)
    if getattr(buffer.sampler, "beta", 1) == 1:  # a lower one corrects only in part, by design
        assert risky == pytest.approx(0.1, abs=0.035)
