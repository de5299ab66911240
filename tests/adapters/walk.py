"""An environment whose observation tells what every later step must be."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

PLACE = spaces.Box(0, 1e4, (3,), np.float32)


def length(env, episode):
    return 4 + (env + episode) % 4


def pay(env, episode, step):
    return env + episode / 8 + step / 64


class Walk(gym.Env):
    """Observes (env, episode, step). Even episodes terminate, and odd ones are truncated."""

    def __init__(self, env=0, kind="box", continuous=False):
        self.kind = kind
        self.place = np.array([env, -1, 0], np.float32)
        self.action_space = spaces.Box(-1, 1, (2,)) if continuous else spaces.Discrete(2)
        self.observation_space = {
            "box": PLACE,
            "dict": spaces.Dict(place=PLACE, step=spaces.Discrete(8)),
            "tuple": spaces.Tuple((PLACE, spaces.Discrete(8))),
        }[kind]

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place[1:] = self.place[1] + 1, 0
        return self._observe(), {"task": int(self.place[0])}

    def step(self, action):
        env, episode, step = map(int, self.place)
        self.place[2] += 1
        over, even = step + 1 == length(env, episode), episode % 2 == 0
        reward = pay(env, episode, step)
        return self._observe(), reward, over and even, over and not even, {"task": env}

    def _observe(self):
        place, step = self.place.copy(), int(self.place[2])
        return {"box": place, "dict": {"place": place, "step": step}, "tuple": (place, step)}[
            self.kind
        ]


def places(obs):
    """The (env, episode, step) rows of any kind of observation."""
    if isinstance(obs, tuple):
        obs = obs[0]
    elif hasattr(obs, "keys"):
        obs = obs["place"]
    return np.asarray(obs).round().astype(int)


def outcomes(obs, n_step=1, gamma=1.0, cuts=None):
    """What follows each observation. `cuts` maps (env, episode) to a length cut short."""
    rows = []
    for env, episode, step in places(obs).tolist():
        natural = length(env, episode)
        end = (cuts or {}).get((env, episode), natural)
        assert step < end, f"{(env, episode, step)} is a final observation, not a step"
        steps = min(n_step, end - step)
        terminated = step + steps == natural and episode % 2 == 0
        rows.append(
            {
                "reward": sum(gamma**k * pay(env, episode, step + k) for k in range(steps)),
                "next_obs": (env, episode, step + steps),
                "terminated": terminated,
                "truncated": step + steps == end and not terminated,
                "discount": 0 if terminated else gamma**steps,
            }
        )
    assert rows
    return {name: np.array([row[name] for row in rows]) for name in rows[0]}


def assert_true_to_walk(rows, n_step=1, gamma=1.0, cuts=None):
    expected = outcomes(rows["obs"], n_step, gamma, cuts)
    np.testing.assert_array_equal(places(rows["next_obs"]), expected.pop("next_obs"))
    for name, values in expected.items():
        if name != "discount" or gamma != 1:
            np.testing.assert_allclose(np.asarray(rows[name], float), values, 1e-5, err_msg=name)


def seen(rows):
    return set(map(tuple, places(rows["obs"]).tolist()))
