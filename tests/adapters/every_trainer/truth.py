"""What every run checks of the buffer that it leaves, on the environment `Walk`."""

import numpy as np

from rlblocks import presets
from tests.adapters.walk import length, pay, places

GAMMA = 0.99  # The default of all three libraries.

# Without n-step returns, and with them joined on read and on write.
BUFFERS = {
    "plain": (presets.fifo, 1),
    "fifo n=3": (presets.fifo, 3),
    "reservoir n=3": (presets.reservoir, 3),
}


def build(name, capacity=1000):
    preset, n_step = BUFFERS[name]
    return preset(capacity, seed=0, **({"n_step": n_step, "gamma": GAMMA} if n_step > 1 else {}))


def assert_returns_are_true(obs, reward, next_obs, n_step, whole=True):
    """Each row covers steps of one episode: if `whole`, as many as there can be."""
    rows = zip(places(obs).tolist(), places(next_obs).tolist(), np.ravel(reward), strict=True)
    for (env, episode, step), (*reached, stop), paid in rows:
        furthest = min(step + n_step, length(env, episode))
        assert reached == [env, episode]
        assert stop == furthest if whole else step < stop <= furthest
        expected = sum(GAMMA ** (t - step) * pay(env, episode, t) for t in range(step, stop))
        np.testing.assert_allclose(paid, expected, 1e-5)


def assert_buffer_is_true(buffer, n_step, whole=True):
    batch = buffer.sample(300)
    obs, next_obs = (
        part["observation"] if isinstance(part, dict) and "observation" in part else part
        for part in (batch["obs"], batch["next_obs"])
    )
    assert_returns_are_true(obs, batch["reward"], next_obs, n_step, whole)
