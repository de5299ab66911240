"""A run that is interrupted goes on to the numbers of one that was not."""

import os
import subprocess
import sys
import threading
from pathlib import Path

import attrs
import numpy as np
import pytest

from rlblocks import presets
from rlblocks.experiments import Results, Task, load_experiment, run, snapshots
from rlblocks.experiments.learner import Learner
from tests.experiments.toys import Guess, ListBuffer, tiny


class Unpicklable(Guess):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()


class Unseeded(Guess):
    def step(self, action):
        return self.obs, np.random.normal(action), True, False, {}


def locked(capacity, seed):
    buffer = ListBuffer(capacity)
    buffer.lock = threading.Lock()
    return buffer


def minatar():
    settings = {"evaluation_episodes": 2, "curve_episodes": 1, "curve_points": 2, "envs": 4}
    experiment = load_experiment("minatar", scale=0.002, learning_starts=50, **settings)
    tasks = [attrs.evolve(task, evaluation_steps=20) for task in experiment.tasks]
    changes = {"methods": ["lifelong"], "capacity": 50_000, "batch_size": 4}
    return attrs.evolve(experiment, tasks=tasks, normalize=False, forward_transfer=False, **changes)


POLES = [Task("CartPole-v1", 40, drift={"gravity": [k, 20]}) for k in (1, 9)]
PENDULUMS = [Task("Pendulum-v1", 40, options={"m": m}, max_steps=15) for m in (1, 2)]
SAC = {"use": "sac", "hidden": [4], "random_steps": 9}
SB3 = {"use": "sb3", "policy_kwargs": {"net_arch": [4]}, "learning_starts": 5}


def unlike():
    """Its second task has a specialist from step 500."""
    tasks = [Task(Guess, steps, options={"kind": k}) for k, steps in enumerate([120, 1200])]
    settings = {"envs": 20, "update_every": 20, "curve_points": 3, "capacity": 600}
    return returns(tasks, methods=["lifelong"], **settings)


def returns(tasks=POLES, **changes):
    return tiny(tasks=tasks, score="return", evaluation_episodes=2, curve_episodes=2, **changes)


@pytest.mark.parametrize(
    ("make", "saves", "steps_left"),
    [
        (lambda: returns(methods=["lifelong"], agent={"hidden": [8], "n_step": 3}), 3, 20),
        (lambda: returns(methods=["prioritized"]), 2, 40),
        (lambda: returns(methods=["ewc"]), 3, 20),
        (lambda: returns(methods=["arrival_surprise"]), 1, 60),
        (lambda: returns(methods=["reset_replay"]), 2, 40),
        (lambda: returns(methods=[ListBuffer]), 1, 60),
        (lambda: returns(methods=[lambda size: presets.reservoir(size)], agent=SB3), 1, 60),
        (lambda: returns(PENDULUMS, methods=["agem"], agent=SAC, envs=3), 3, 20),
        (lambda: returns([Task(Unpicklable, 40)]), 1, 20),
        (minatar, 5, 450),
        (unlike, 5, 400),
        # These start again.
        (lambda: returns([Task(Unseeded, 40)]), 1, 40),
        (lambda: returns(methods=[locked]), 1, 80),
    ],
)
def test_a_run_goes_on_from_its_last_point(tmp_path, monkeypatch, make, saves, steps_left):
    experiment, save, play, calls, played = make(), snapshots.Snapshots.save, Learner.play, [], []

    def save_and_stop(self, state):
        calls.append(save(self, state))
        if len(calls) == saves:
            raise KeyboardInterrupt

    def counted(self, rollout, steps, learn=True):
        played.append(steps * learn)
        play(self, rollout, steps, learn)
        weights = getattr(self.agent, "actor", None) or self.agent.model
        ends.append([p.tolist() for p in getattr(weights, "policy", weights).parameters()])

    ends = []
    monkeypatch.setattr(Learner, "play", counted)
    expected, weights = run(experiment, workers=1, progress=False), ends[-1]
    monkeypatch.setattr(snapshots.Snapshots, "save", save_and_stop)
    with pytest.raises(KeyboardInterrupt):
        run(experiment, tmp_path, workers=1, progress=False)
    played.clear()
    assert run(experiment, tmp_path, workers=1, progress=False) == expected
    assert ends[-1] == weights and sum(played) == steps_left
    assert [path.name for path in tmp_path.iterdir()] == ["results.json"]


class Fatal(Guess):
    """Ends the process without a word at its 30th step, if $TOY_FAIL is set."""

    steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 30 and "TOY_FAIL" in os.environ:
            os._exit(9)
        return super().step(action)


def fatal(**changes):
    return tiny(tasks=[Task(Fatal, 40)], methods=["lifelong"], **changes)


def test_a_killed_process_leaves_a_snapshot_that_only_its_own_settings_find(tmp_path):
    code = f"from {__name__} import *; run(fatal(), sys.argv[1], workers=1, progress=False)"
    killed = subprocess.run(
        [sys.executable, "-c", code, tmp_path],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TOY_FAIL": "1"},
    )
    assert killed.returncode == 9 and Results.load(tmp_path).runs == []
    for experiment, left in (fatal(batch_size=3), 1), (fatal(), 0):
        expected = run(experiment, workers=1, progress=False)
        assert run(experiment, tmp_path, workers=1, progress=False) == expected
        assert len(list(tmp_path.glob("unfinished/*"))) == left
        (tmp_path / "results.json").unlink()
