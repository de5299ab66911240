"""Methods, capacities, scores, hooks and the kinds of task."""

import io
import warnings

import attrs
import gymnasium as gym
import numpy as np
import pytest
import torch

from rlblocks import presets
from rlblocks.experiments import Results, Task, plot_capacities, plot_results, run
from tests.experiments.toys import AlwaysFirst, Guess, ListBuffer, tiny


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
        spied(boundaries="hidden", methods=["task_balanced"])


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
    told, results = spied(tasks=tasks, score="return")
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
    results = quietly(tiny(methods=methods, forward_transfer=True))
    assert results.buffers == ["fifo", "ewc", "agem", "idle", "slow", "sb3"]
    options = results.settings["buffers"]["ewc"]["agent"]["options"]
    assert (options["consolidate"], options["hidden"]) == ("ewc", [8])
    assert [run.get("reference") for run in results.scratch[::2]] == [None, "idle", "sb3"]
    assert results.metric("forward_transfer", "idle") == pytest.approx(0, abs=0.1)
    assert np.ptp(results.success("slow"), axis=1).max() == 0 < np.ptp(results.success("fifo"))


def test_sac_runs_with_every_extra_loss():
    tasks = [Task("Pendulum-v1", 12, options={"m": m}, max_steps=5) for m in (1, 2)]
    extra = {"extra_loss": lambda agent, batch: agent.actor(batch.obs).square().mean()}
    methods = [
        "fifo",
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
    changes = {"methods": ["fifo", "reservoir", "unlimited"], "agent": AlwaysFirst}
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

    quietly(tiny(agent=agent, methods=[buffer], device="cpu:0"))
    assert seen == ["cpu:0"] * 4


def test_a_buffer_may_forward_through_getattr():
    class Forwarding:
        def __init__(self, capacity):
            self.inner = presets.fifo(capacity)

        def __getattr__(self, name):
            return getattr(self.inner, name)

    results = quietly(tiny(methods=[Forwarding]))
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
        tasks=[Task(Guess, 20)], agent=Unstable, methods=["prioritized"], seeds=[0, 1]
    )
    for _ in range(2):
        with pytest.warns(UserWarning, match="prioritized with seed 0 diverged"):
            results = quietly(experiment, tmp_path)
        assert results.seeds("prioritized") == [1] and results == Results.load(tmp_path)
    assert built == [0, 0, 1, 0]  # each call's trial, and each run once
    assert "1 (+1 failed)" in results.table()
    assert "0 (+1 failed)" in results.select(["prioritized"], [0]).table("prioritized")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"methods": ["ewc"], "boundaries": "hidden"}, "ewc: consolidate acts when a stage ends"),
        ({"methods": ["agem"], "boundaries": "hidden"}, 'set boundaries = "known"'),
        ({"methods": ["reset"], "boundaries": "hidden"}, "resets at each stage"),
        ({"agent": {"frozen_anchor": 1}, "boundaries": "hidden"}, "frozen_anchor acts when"),
        ({"methods": ["ewc"], "agent": AlwaysFirst}, "'consolidate', which AlwaysFirst lacks"),
        ({"methods": ["lifelong"], "agent": AlwaysFirst}, "which AlwaysFirst lacks"),
        ({"methods": ["lifelong"], "agent": "sb3"}, "which sb3 lacks"),
        ({"methods": ["clear"], "agent": "sac"}, "'policy_cloning', which sac lacks"),
        ({"methods": ["prioritized"], "agent": AlwaysFirst}, "returns no TD errors"),
        ({"methods": ["prioritized"], "agent": "sb3"}, "returns no TD errors"),
        ({"methods": [{"use": "dual_memory", "keep": "surprise"}], "agent": "sb3"}, "no TD errors"),
        ({"methods": [{"use": "fifo", "gamma": 0.5}]}, "gamma = 0.5 and the agent 0.9"),
        ({"methods": [ListBuffer], "agent": {"n_step": 3}}, "must take readers"),
        ({"methods": [ListBuffer], "envs": 2}, "has no method extend"),
        ({"agent": AlwaysFirst, "envs": 2}, "set envs = 1"),
        ({"agent": {"policy_cloning": 1}}, "needs anchor"),
        ({"scratch_buffer": "ewc"}, "unknown buffer 'ewc'"),
        ({"learning_starts": 81}, "would never train"),
        ({"tasks": [*dials(1), Task(Dial, 11)], "orders": [["Dial"], ["Dial (level=1)"]]}, "same"),
    ],
)
def test_what_cannot_run_as_named_is_refused(tmp_path, changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        quietly(tiny(**changes), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("boundaries", ["known", "hidden"])
def test_the_saved_settings_are_what_ran(boundaries):
    built = []

    def agent(observation_space, action_space, anchor=0, frozen_anchor=0, average_rate=0):
        built.append(
            {"anchor": anchor, "frozen_anchor": frozen_anchor, "average_rate": average_rate}
        )
        agent = AlwaysFirst(observation_space, action_space)
        agent.learn = lambda batch: built[-1].update(batch_size=len(batch))
        return agent

    saved = quietly(tiny(methods=["lifelong"], agent=agent, boundaries=boundaries)).settings
    method = saved["buffers"]["lifelong"]
    assert built[-1] == method["agent"]["options"] | {"batch_size": method["batch_size"]}
    assert bool(built[-1]["frozen_anchor"]) == (boundaries == "known") != bool(built[-1]["anchor"])


class Bandit(gym.Env):
    """Arm 0 pays `prize` with a chance of 0.1, and arm 1 a sure `wage`. `info` tells the pull."""

    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)

    def __init__(self, prize, wage):
        self.prize, self.wage = prize, wage

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.ones(1, "f"), {}

    def step(self, action):
        reward = self.wage if action else self.prize * (self.np_random.random() < 0.1)
        return np.ones(1, "f"), reward, True, False, {"sure": action == 1}


@pytest.mark.filterwarnings("ignore:.*never count as solved")
@pytest.mark.parametrize("boundaries", ["known", "hidden"])
@pytest.mark.parametrize(("prize", "wage"), [(1, 0.2), (10, 0.5), (-10, -0.5)])
def test_lifelong_picks_the_better_arm_of_a_bandit(prize, wage, boundaries):
    bandit = Task(Bandit, 1600, options={"prize": prize, "wage": wage})
    settings = {"envs": 16, "update_every": 16, "batch_size": 64, "capacity": 2000}
    settings |= {"agent": {"hidden": [8], "learning_rate": 0.02, "epsilon_end": 0.8}}
    settings |= {"score": "info:sure", "boundaries": boundaries, "seeds": [0, 1]}
    results = quietly(tiny(tasks=[bandit], repeats=2, methods=["lifelong"], **settings))
    assert results.metric("final", "lifelong").tolist() == [wage > prize / 10] * 2


def test_each_seed_plays_its_order_and_is_normalized_by_its_own_steps():
    tasks = [Task(Dial, 10, name=name, options={"level": k}) for k, name in enumerate("abc", 1)]

    class Counter(AlwaysFirst):
        """Its actions tell how long it has trained, unless a stage has begun since."""

        def explore(self, obs, step):
            self.steps = step + 1
            return 0

        def act(self, obs):
            return np.full(len(obs), getattr(self, "steps", 0))

    class Paid(Dial):
        def step(self, action):
            obs, level, *rest = super().step(action)
            return obs, level * action, *rest

    tasks = [attrs.evolve(task, env=Paid) for task in tasks]
    changes = {"orders": [[*"aba"], [*"ccb"]], "seeds": [0, 1, 2], "score": "return"}
    changes |= {"normalize": True}
    results = quietly(tiny(tasks=tasks, agent=Counter, methods=["unlimited"], scale=2, **changes))
    held = results.curves("unlimited")["memory"][:, -1]
    assert held.tolist() == [[40, 20, 0], [0, 20, 40], [40, 20, 0]]
    expected = [[0.5, 1, np.nan], [np.nan, 1, 0.5], [0.5, 1, np.nan]]
    np.testing.assert_equal(results.by_task("normalized", "unlimited"), expected)
    assert results.metric("normalized", "unlimited").tolist() == [0.75] * 3
    assert results.metric("held_out", "unlimited").tolist() == [2 * 20 * k for k in (3, 1, 3)]


def test_resets_build_the_agent_anew_with_or_without_its_memory():
    seeds = []

    def agent(observation_space, action_space, seed):
        return seeds.append(seed) or AlwaysFirst(observation_space, action_space)

    results = quietly(tiny(methods=["reset", "reset_replay"], agent=agent, capacity=100))
    held = [results.curves(name)["memory"][0, -1].tolist() for name in results.buffers]
    assert held == [[0, 40], [40, 40]]
    assert seeds[2:] == [0, seeds[3]] * 2 and seeds[3] != 0


def test_several_environments_keep_their_steps_apart():
    class Walk(Dial):
        def reset(self, *, seed=None, options=None):
            gym.Env.reset(self, seed=seed)
            self.place = np.array([self.np_random.integers(90)], "f")
            return self.place, {}

        def step(self, action):
            self.place = self.place + 1
            return self.place, float(self.place[0]), False, False, {}

    batches = []
    agent = {"hidden": [4], "n_step": 2, "gamma": 1.0}
    agent["extra_loss"] = lambda agent, batch: batches.append(batch) or 0
    results = quietly(
        tiny(tasks=[Task(Walk, 50, max_steps=99, evaluation_steps=1)], envs=4, agent=agent)
    )
    assert results.curves("fifo")["steps"].tolist() == [0, 25, 50]
    assert len(batches) >= 20
    for batch in batches:  # but for the trial's cut, each sums two steps of its own walk
        whole = (batch.next_obs - batch.obs)[:, 0] == 2
        assert torch.equal(batch.reward[whole], 2 * batch.obs[whole, 0] + 3)
    assert whole.all()
