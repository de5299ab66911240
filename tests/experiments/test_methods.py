"""Methods, capacities, scores, hooks and the kinds of task."""

import io
import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch

from rlblocks import presets
from rlblocks.experiments import DoubleDQN, Results, Task, plot_capacities, plot_results, run
from tests.experiments.toys import AlwaysFirst, Guess, tiny


def quietly(experiment, out=None):
    return run(experiment, out, workers=1, progress=False)


class Dial(gym.Env):
    """Shows its `level` and pays it, for two steps. Only the first can be a success."""

    observation_space, action_space = gym.spaces.Box(-99, 99, (1,)), gym.spaces.Discrete(2)

    def __init__(self, level=1):
        self.level = level

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.array([self.level], "f"), {}

    def step(self, action):
        self.steps += 1
        info = {"success": self.level < 0 and self.steps == 1}
        return np.array([self.level], "f"), self.level, self.steps == 2, False, info


def dials(*levels):
    return [Task(Dial, 10, options={"level": level}) for level in levels]


def spied(**changes):
    """What an agent with every hook is told in a run, and the run's results."""
    log = []

    class Spy:
        def __init__(self, observation_space, action_space):
            log.clear()

        act = AlwaysFirst.act

        def explore(self, obs, step):
            log.append(("step", step))
            return 0

        def annotate(self, row):
            log.append(("row", dict(row)))
            return {"double": 2 * row["obs"]}

        def start_stage(self, task, buffer):
            log.append(("stage", ("start", task, len(buffer))))

        def end_stage(self, task, buffer):
            log.append(("stage", ("end", task, len(buffer))))

        def update(self, buffer):
            batch = buffer.sample(3)
            log.append(("update", torch.equal(batch.double, 2 * batch.obs)))

    results = quietly(tiny(**{"tasks": dials(1, 2), "agent": Spy, **changes}))
    kinds = ("step", "row", "stage", "update")
    return {kind: [value for key, value in log if key == kind] for kind in kinds}, results


def test_hooks_and_several_updates_a_step():
    told, _ = spied(update_every=1, gradient_steps=3)
    assert told["step"] == [*range(10)] * 2
    assert told["stage"] == [("start", 0, 0), ("end", 0, 10), ("start", 1, 10), ("end", 1, 20)]
    assert told["update"] == [True] * 3 * len(range(8, 21))


def test_hidden_boundaries_reach_neither_agent_nor_buffer():
    told, results = spied(boundaries="hidden", capacity=14)
    assert (told["step"], told["stage"]) == ([*range(20)], [])
    assert not any("task" in row for row in told["row"])
    assert results.curves("fifo")["memory"][0, -1].tolist() == [4, 10]
    with pytest.raises(ValueError, match="hidden boundaries"):
        spied(boundaries="hidden", buffers=["task_balanced"])


def test_an_update_that_only_serves_learn_is_no_hook():
    class Released(AlwaysFirst):
        def learn(self, batch):
            return self.update(batch)

        def update(self, batch):
            return batch.reward

    assert quietly(tiny(agent=Released)).seeds("fifo") == [0]


def test_options_drift_by_episode_and_a_task_may_be_only_evaluated():
    tasks = [
        Task(Dial, options={"level": -7}, train=False),
        Task(Dial, 10, drift={"level": [0, 5]}),
    ]
    told, results = spied(tasks=tasks, score="return", forward_transfer=True)
    assert [row["reward"] for row in told["row"]] == pytest.approx([0, 0, 1, 1, 2, 2, 3, 3, 4, 4])
    assert results.tasks == ["Dial (level=-7)", "Dial (level=0 to 5)"]
    assert results.scores("fifo").tolist() == [[[-14, 10]]]
    assert (results.metric("final", "fifo"), results.metric("held_out", "fifo")) == (10, -14)


@pytest.mark.parametrize(
    ("score", "scores"), [("success", [0, 1]), ("return", [-2, 6]), ("info:success", [1, 0])]
)
@pytest.mark.filterwarnings("ignore:.*never count as solved")
def test_each_kind_of_score(tmp_path, score, scores):
    results = quietly(tiny(tasks=dials(-1, 3), agent=AlwaysFirst, score=score), tmp_path)
    assert results.scores("fifo")[0, -1].tolist() == scores
    assert Results.load(tmp_path).metric("final", "fifo") == np.mean(scores)
    assert plot_results(results).axes[0].lines[1].get_ydata()[-1] == scores[1]


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        (Task("Pendulum-v1", 9), {"agent": "sac"}, "needs a return above 0"),
        (Task("Pendulum-v1", 9, solved_at=5), {"agent": "sac"}, "needs a return of 5"),
        (Task("CartPole-v1", 9, max_steps=200), {}, "return of 475, but episodes end after 200"),
        (Task("CartPole-v1", 9), {"score": "info:success"}, "had no 'success'"),
        (Task("CartPole-v1", 9), {"learning_starts": 9}, "will never train"),
        (Task("CartPole-v1", 9), {}, None),
        (Task("Acrobot-v1", 9, max_steps=20), {}, None),
        (Task("Pendulum-v1", 9, max_steps=9, solved_at=-200), {"agent": "sac"}, None),
        (Task("MiniGrid-Empty-5x5-v0", 9, max_steps=9), {}, None),
    ],
)
def test_a_run_in_vain_is_a_warning_before_training(tmp_path, task, changes, message):
    experiment = tiny(tasks=[task], evaluation_episodes=1, curve_episodes=1, **changes)
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if message is None:
            assert quietly(experiment).runs
        else:
            with pytest.raises(UserWarning, match=message):
                quietly(experiment, tmp_path / "out")
            assert not (tmp_path / "out").exists()


def test_methods_pair_agents_with_buffers():
    methods = [
        *("fifo", "ewc", "agem"),
        {"name": "idle", "agent": AlwaysFirst, "buffer": "reservoir"},
        {"name": "slow", "agent": {"learning_rate": 0.0}},
        {"name": "sb3", "agent": {"use": "sb3", "policy_kwargs": {"net_arch": [4]}}},
    ]
    results = quietly(tiny(buffers=[], methods=methods, forward_transfer=True))
    assert results.buffers == ["fifo", "ewc", "agem", "idle", "slow", "sb3"]
    options = results.settings["buffers"]["ewc"]["agent"]["options"]
    assert (options["consolidate"], options["hidden"]) == ("ewc", [8])
    assert [run.get("reference") for run in results.scratch] == [None, "idle", "sb3"]
    assert results.metric("forward_transfer", "idle") == pytest.approx(0, abs=0.1)
    assert np.ptp(results.success("slow"), axis=1).max() == 0 < np.ptp(results.success("fifo"))
    with pytest.raises(ValueError, match="'consolidate', which AlwaysFirst lacks"):
        quietly(tiny(methods=["ewc"], agent=AlwaysFirst))


def test_sac_runs_with_every_extra_loss():
    tasks = [Task("Pendulum-v1", 12, options={"m": m}, max_steps=5) for m in (1, 2)]
    extra = {"extra_loss": lambda agent, batch: agent.actor(batch.obs).square().mean()}
    methods = [
        "ewc",
        "agem",
        {"name": "anchored", "agent": {"frozen_anchor": 5}},
        {"name": "own", "agent": extra},
    ]
    agent = {"use": "sac", "hidden": [4], "random_steps": 2}
    results = quietly(tiny(tasks=tasks, agent=agent, methods=methods, score="return"))
    assert len({record["final"] for record in results.records()}) == 5


def test_doors_and_plain_grids_share_a_curriculum():
    tasks = [Task(f"MiniGrid-{name}-5x5-v0", 9, max_steps=5) for name in ("Empty", "DoorKey")]
    told, _ = spied(tasks=tasks, evaluation_episodes=1, curve_episodes=1)
    assert {row["obs"].shape for row in told["row"]} == {(7, 7, 16)}


def test_minatars_games_share_a_curriculum():
    pytest.importorskip("minatar")
    tasks = [Task(f"MinAtar/{name}-v0", 9, max_steps=5) for name in ("Breakout", "Seaquest")]
    told, _ = spied(tasks=tasks, evaluation_episodes=1, curve_episodes=1, score="return")
    assert {row["obs"].shape for row in told["row"]} == {(10, 10, 10)}
    used = [np.any([r["obs"] for r in told["row"] if r["task"] == k], (0, 1, 2)) for k in (0, 1)]
    assert used[0].tolist() == [True] * 4 + [False] * 6 and used[1][4:].any()


def test_several_capacities(tmp_path):
    changes = {"buffers": ["fifo", "reservoir", "unlimited"], "agent": AlwaysFirst}
    first = quietly(tiny(capacity=[5], forward_transfer=True, **changes), tmp_path)
    results = quietly(tiny(capacity=[5, 50], forward_transfer=True, **changes), tmp_path)
    assert results.buffers == ["fifo@5", "fifo@50", "reservoir@5", "reservoir@50", "unlimited"]
    assert results.runs[0] == first.runs[0] and results == Results.load(tmp_path)
    held = [results.curves(name)["memory"][0, -1].sum() for name in results.buffers]
    assert held == [5, 50, 5, 50, 80]
    assert results.select(["fifo"], [0]).buffers == ["fifo@5", "fifo@50"]
    assert results.difference("reservoir@5", "fifo").value == 0
    assert not np.isnan([record["forward_transfer"] for record in results.records()]).any()
    assert len(results.table("fifo").splitlines()) == 7
    figure = plot_capacities(results)
    figure.savefig(io.BytesIO())
    final = results.metric("final", "fifo@5").item()
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[5, final], [50, final]]


def test_the_device_reaches_agent_and_buffer():
    seen = []

    def agent(observation_space, action_space, device):
        return seen.append(device) or AlwaysFirst(observation_space, action_space)

    def buffer(capacity, **options):
        return seen.append(options["device"]) or presets.fifo(capacity)

    quietly(tiny(agent=agent, buffers=[buffer], device="cpu:0"))
    assert seen == ["cpu:0"] * 4


def test_a_buffer_may_forward_through_getattr():
    class Forwarding:
        def __init__(self, capacity):
            self.inner = presets.fifo(capacity)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    results = quietly(tiny(buffers=[Forwarding]))
    assert results.curves("Forwarding")["memory"][0, -1].tolist() == [0, 20]


@pytest.mark.parametrize("symptom", ["errors", "distribution"])
def test_a_seed_that_diverges_is_recorded_and_the_others_go_on(tmp_path, symptom):
    built = []

    class Unstable(AlwaysFirst):
        def __init__(self, observation_space, action_space, seed):
            built.append(seed)
            self.scale = torch.tensor(1.0 if seed else torch.nan)

        def learn(self, batch):
            if symptom == "distribution":
                torch.distributions.Normal(self.scale, 1, validate_args=True)
            return self.scale * batch.reward

    experiment = tiny(
        tasks=[Task(Guess, 20)], agent=Unstable, buffers=["prioritized"], seeds=[0, 1]
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="prioritized with seed 0 diverged"):
            results = quietly(experiment, tmp_path)
        assert results.seeds("prioritized") == [1] and results == Results.load(tmp_path)
    assert built == [0, 0, 1, 0]  # each call's trial, and each run once
    assert "1 (+1 failed)" in results.table()
    assert "0 (+1 failed)" in results.select(["prioritized"], [0]).table("prioritized")


@pytest.mark.parametrize(("capacity", "frozen"), [(1000, 0), (2, 2)])
def test_lifelong_freezes_anchors_only_when_memory_is_scarce(capacity, frozen):
    built = []

    class Watched(DoubleDQN):
        def end_stage(self, task, buffer):
            super().end_stage(task, buffer)
            built.append(buffer.contents())

    agent = {"use": Watched, "hidden": [4]}
    quietly(tiny(buffers=["lifelong"], agent=agent, capacity=capacity))
    assert (built[-1].anchor_from < 0).sum() == frozen
    assert torch.equal(built[-1]["return"], built[-1].reward)
    assert frozen or (len(built[-1]), built[-1]["count"].sum()) == (8, 80)
    with pytest.warns(UserWarning, match="'anchor': AlwaysFirst goes without"):
        quietly(tiny(buffers=["lifelong"], agent=AlwaysFirst))
