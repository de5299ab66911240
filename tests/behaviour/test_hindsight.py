"""Hindsight goals, against the episodes that were written."""

import collections
import random

import numpy as np
import pytest
import torch

import rlblocks as rl
from tests.behaviour.goals import NEVER, distance, reached, with_goals
from tests.behaviour.kit import Kit, assert_frequencies, columns, seeds, walk
from tests.behaviour.naive import GAMMA, World
from tests.behaviour.own_blocks import Scattering

DISCOUNT = 0.6


def goals_by(strategy, *settings):
    discount = DISCOUNT if strategy == "geometric" else None
    return rl.Hindsight(distance, strategy, *settings, discount=discount)


def expected_row(step, goal, n, terminates):
    reward = 0.0
    for count, each in enumerate(step.near(0, n - 1), 1):
        own, fields = goal == NEVER, each.fields
        reward += GAMMA ** (count - 1) * (fields["reward"] if own else -abs(each.k - goal))
        terminated = each.k == goal if terminates and not own else bool(fields["terminated"])
        if terminated:
            break
    return reward, GAMMA**count * (not terminated), terminated, each.k


@pytest.mark.filterwarnings("ignore:the checkpoint had dropped")
@pytest.mark.parametrize("seed", seeds(2))
@pytest.mark.parametrize("strategy", ["future", "geometric", "final", "episode"])
def test_each_goal_is_from_the_rows_episode_and_each_reward_is_computed_again(kit, strategy, seed):
    rng = random.Random(f"{seed} {strategy}")
    world, n, terminates = World(rng), rng.choice([1, 3]), rng.random() < 0.5
    stack, eviction = rng.choice([0, 0, 1, 3]), rng.choice([rl.FIFO, rl.FIFO, Scattering])

    def build(capacity):
        hindsight = goals_by(strategy, 0.8, reached if terminates else None)
        return kit.buffer(
            capacity,
            priorities={"p": rl.RandomPriority()},
            eviction=eviction(),
            sampler=rl.PrioritizedSampler("p") if seed % 2 else rl.UniformSampler(),
            readers=[rl.NStep(n, GAMMA), hindsight, *[rl.FrameStack(max(stack, 1))] * bool(stack)],
            max_streams=3,
        )

    buffer, relabelled = build(50), 0
    for call in range(7):
        streams = rng.choices(range(3), k=rng.choice([8, 30]))
        buffer.extend(with_goals(columns([world.step(s).fields for s in streams])), streams)
        if call == 2:
            buffer.remove(rng.choices(buffer.contents().ids.tolist(), k=3))
            buffer.end_episode(0)
            world.cut([0])
        if call == 4:
            state, buffer = buffer.state_dict(), build(rng.choice([35, 50, 80]))
            buffer.load_state_dict(state)
        if not buffer.can_sample(1):
            continue
        held, batch = set(buffer.held()), buffer.sample(60)
        goals = [each["desired_goal"].view(60, -1) for each in (batch.obs, batch.next_obs)]
        assert torch.cat(goals, 1).eq(goals[0][:, :1]).all()
        last = batch.next_obs["achieved_goal"].view(60, -1)[:, -1]
        parts = batch.k, goals[0][:, 0], batch.reward, batch.discount, batch.terminated, last
        for k, goal, *row in zip(*(part.tolist() for part in parts), strict=True):
            step = world.steps[k]
            assert tuple(row) == expected_row(step, goal, n, terminates)
            assert goal == NEVER or goal in candidates(step, held, strategy)
            relabelled += goal != NEVER
    assert relabelled
    assert buffer.contents().obs["desired_goal"].eq(NEVER).all()
    buffer.check()


def candidates(step, held, strategy):
    """The steps of the unbroken run around `step` that the strategy chooses from."""
    numbers = [each.k for each in step.episode]
    gaps = [-1, *(at for at, k in enumerate(numbers) if k not in held), len(numbers)]
    start = max(at for at in gaps if at < step.position) + 1
    stop = min(at for at in gaps if at > step.position)
    return numbers[{"final": stop - 1, "episode": start}.get(strategy, step.position) : stop]


@pytest.mark.parametrize("stack", [None, 2])
@pytest.mark.parametrize("strategy", ["future", "geometric", "final", "episode"])
def test_goals_have_the_strategys_chances(kit, strategy, stack):
    rng = random.Random(1)
    world, streams = World(rng), [0, 1] * 25
    world.end_chance = 0.15
    buffer = kit.preset(
        "fifo", 24, readers=[goals_by(strategy, 0.75)], frame_stack=stack, max_streams=2
    )
    buffer.extend(with_goals(columns([world.step(s).fields for s in streams])), streams)
    held, chances = set(buffer.held()), np.zeros((50, 51))
    contents = buffer.contents()
    for k in contents.k[buffer.get(contents.ids).weights > 0].tolist():
        goals = candidates(world.steps[k], held, strategy)
        odds = (DISCOUNT if strategy == "geometric" else 1) ** np.arange(len(goals))
        chances[k, goals], chances[k, 50] = 0.75 * odds / odds.sum(), 0.25
    assert max(collections.Counter(id(world.steps[k].episode) for k in held).values()) > 4
    batch = buffer.sample(20_000)
    goals = batch.obs["desired_goal"].view(20_000, -1)[:, 0].long()
    assert_frequencies(batch.k * 51 + goals.where(goals >= 0, 50), chances.ravel())


def test_goals_may_have_other_names(kit):
    names = {"achieved_goal": "at", "desired_goal": "to"}
    rows = with_goals(walk(10))
    for name in "obs", "next_obs":
        rows[name] = {names.get(key, key): value for key, value in rows[name].items()}
    buffer = kit.preset("hindsight", 20, distance, "final", 1.0, max_streams=1, **names)
    batch = buffer.get(buffer.extend(rows))
    assert batch.obs["to"].eq(9).all() and batch.reward.tolist() == list(range(-9, 1))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (walk(5), {}, "achieved_goal"),
        (with_goals(walk(5)), {"desired_goal": "wish"}, "obs.wish"),
        (with_goals(walk(5)), {"compute_reward": lambda a, d: (a - d).sum()}, "compute_reward"),
        (with_goals(walk(5)), {"compute_reward": lambda a, d: a - d.T}, "Reduce over"),
        (with_goals(walk(5)), {"compute_terminated": lambda a, d: True}, "compute_terminated"),
    ],
)
def test_what_does_not_fit_is_refused_before_any_row_is_taken(kit, rows, options, message):
    buffer = kit.preset("hindsight", 20, **{"compute_reward": distance} | options)
    with pytest.raises(ValueError, match=message):
        buffer.extend(rows)
    assert not len(buffer) and not buffer.table.fields


def test_compositions_that_cannot_be_right_are_refused(kit):
    with pytest.raises(ValueError, match='join="read"'):
        kit.preset("hindsight", 20, distance, join="write")
    with pytest.raises(ValueError, match="NStep"):
        kit.buffer(20, readers=[rl.Hindsight(distance)], sampler=rl.SliceSampler(3))
    with pytest.raises(ValueError, match="future"):
        rl.Hindsight(distance, "past")
    for strategy, discount in ("geometric", None), ("future", 0.9), ("geometric", 1.5):
        with pytest.raises(ValueError, match="discount"):
            rl.Hindsight(distance, strategy, discount=discount)
    buffer = kit.buffer(20, max_streams=1)
    buffer.extend(with_goals(walk(5)))
    with pytest.raises(ValueError, match="build the buffer"):
        buffer.sample(4, readers=[rl.Hindsight(distance)])


def test_every_back_end_and_device_picks_the_same_goals(kit):
    world, streams, goals = World(random.Random(3)), [0, 1] * 30, []
    rows = with_goals(columns([world.step(s).fields for s in streams]))
    for each in kit, Kit("cpu", "torch"):
        buffer = each.preset("hindsight", 40, distance, gamma=0.5, n_step=2, max_streams=2)
        buffer.extend(rows, streams)
        goals.append(buffer.sample(64).obs["desired_goal"].tolist())
    assert goals[0] == goals[1]


class Arm:
    """With the two kinds of method that Gymnasium-Robotics has: for batches, and for one pair."""

    def compute_reward(self, achieved_goal, goal, info):
        return -(np.linalg.norm(achieved_goal - goal, axis=-1) > 1.5).astype(np.float64)

    def compute_terminated(self, achieved_goal, goal, info):
        return bool(np.linalg.norm(achieved_goal - goal) < 0.5)

    def reward_by_task(self, achieved_goal, goal, info):
        return float(sum(np.linalg.norm(achieved_goal[k] - goal[k]) < 1.5 for k in goal))


def test_functions_of_three_numpy_arguments_work_as_they_are(kit):
    options = {"compute_terminated": Arm().compute_terminated, "gamma": 0.5, "n_step": 2}
    buffer = kit.preset("hindsight", 20, Arm().compute_reward, share=1.0, **options)
    buffer.extend(with_goals(walk(10)))
    batch = buffer.buffer.sample(200).to("cpu")  # numpy takes the goals off a device
    ahead = batch.obs["desired_goal"][:, 0] - batch.k
    assert batch.reward.tolist() == [[0, 0, -1, -1.5][int(k)] for k in ahead.clamp(max=3)]
    assert batch.terminated.equal(ahead <= 1) and len(ahead.unique()) > 4


def with_dict_goals(rows):
    for obs in rows["obs"], rows["next_obs"]:
        for name in "achieved_goal", "desired_goal":
            obs[name] = {"kettle": obs[name], "door": np.tile(2 * obs[name], 2).astype(int)}
    return rows


@pytest.mark.parametrize("n", [1, 2])
@pytest.mark.parametrize("in_numpy", [False, True])
def test_goals_may_be_dicts(kit, in_numpy, n):
    def compute_reward(achieved, desired):
        return sum(((achieved[k] - desired[k]).float().norm(dim=-1) < 1.5) * 1.0 for k in desired)

    function = Arm().reward_by_task if in_numpy else compute_reward
    buffer = kit.preset("hindsight", 20, function, share=0.5, gamma=0.5, n_step=n)
    buffer.extend(with_dict_goals(with_goals(walk(10))))
    batch = (buffer.buffer if in_numpy else buffer).sample(100).to("cpu")
    goals = batch.obs["desired_goal"]
    torch.testing.assert_close(goals, batch.next_obs["desired_goal"])
    assert goals["door"].eq(2 * goals["kettle"]).all() and 20 < goals["kettle"].eq(NEVER).sum() < 80
    for k, goal, reward in zip(batch.k, goals["kettle"][:, 0].tolist(), batch.reward, strict=True):
        steps = range(k, min(k + n, 10))
        each = [at if goal == NEVER else (at == goal) + (abs(at - goal) <= 1) for at in steps]
        assert reward == sum(0.5**i * value for i, value in enumerate(each))


def test_goals_with_other_parts_or_shapes_are_refused(kit):
    for change in lambda goal: goal.pop("door"), lambda goal: goal.update(door=goal["kettle"]):
        rows = with_dict_goals(with_goals(walk(5)))
        change(rows["obs"]["desired_goal"]), change(rows["next_obs"]["desired_goal"])
        with pytest.raises(ValueError, match=r"door.*one shape"):
            kit.preset("hindsight", 20, Arm().reward_by_task).extend(rows)


class OwnOffsets:
    before, after, reads_episode = 1, 2, True

    def __call__(self, window):
        offsets = (window.random() * 16).long() - 8
        return {
            "offset": offsets,
            "far": window.pick("k", offsets),
            "near": window.at("k", offsets.clamp(-1, 2)),
            "remaining": window.remaining,
        }


@pytest.mark.parametrize("seed", seeds(4))
def test_a_reader_gives_each_row_an_offset_of_its_own(kit, seed):
    rng = random.Random(seed)
    world, eviction = World(rng), [rl.FIFO, Scattering][seed % 2]()
    world.end_chance, readers = 0.08, [OwnOffsets(), *[rl.FrameStack(2)] * (seed % 4 // 2)]
    buffer = kit.buffer(60, eviction=eviction, readers=readers, max_streams=2)
    for _ in range(8):
        streams = rng.choices(range(2), k=rng.choice([15, 25, 70]))
        buffer.extend(columns([world.step(s).fields for s in streams]), streams)
        buffer.remove(rng.choices(buffer.contents().ids.tolist(), k=rng.choice([0, 2])))
        if not buffer.can_sample(1):
            continue
        held, batch = set(buffer.held()), buffer.sample(50)
        parts = batch.k, batch.offset, batch.far, batch.near, batch.remaining
        for k, offset, *got in zip(*(part.tolist() for part in parts), strict=True):
            run = candidates(world.steps[k], held, "episode")
            places = np.clip(
                run.index(k) + np.array([offset, np.clip(offset, -1, 2)]), 0, len(run) - 1
            )
            assert got == [run[places[0]], run[places[1]], len(run) - 1 - run.index(k)]


def test_offsets_that_do_not_fit_are_refused(kit):
    class Reads(OwnOffsets):
        def __call__(self, window):
            return {"x": read(window, torch.full((window.count,), 3, device=kit.device))}

    for read, message in [  # noqa: B007
        (lambda window, offsets: window.pick("k", offsets[1:]), "one a row"),
        (lambda window, offsets: window.pick("k", offsets / 2), "integers"),
        (lambda window, offsets: window.pick("k", "geometric"), "discount"),
        *[(lambda window, offsets: window.at("k", offsets), "3 steps away")] * kit.on_cpu,
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            kit.buffer(9, readers=[Reads()]).extend(walk(5))
