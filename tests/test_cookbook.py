"""Each rule of the cookbook against its paper's formula, worked out here in plain Python."""

import collections
import math
import random
import re
import statistics
from pathlib import Path

import pytest
import torch

from rlblocks import FrameStack, NStep, Slice
from tutorials.cookbook import (
    bbf,
    best_episodes,
    combined,
    curious,
    dqfd,
    dreamer,
    grpo,
    loss_adjusted,
    r2d2,
    rank_based,
    recent_experience,
    rollout_queue,
    self_imitation,
)

ROOT = Path(__file__).parent.parent
DRAWS = 50_000


@pytest.fixture(params=["auto", "torch"])
def options(request):
    return {"seed": 0, "backend": request.param}


def reward_of(number):
    return number * 7 % 5 - 1.0


def episode(first, length, **fields):
    """Steps that are numbered from `first`, of which the last terminates."""
    numbers = torch.arange(first, first + length)
    return {
        "number": numbers,
        "obs": numbers[:, None].float(),
        "reward": reward_of(numbers),
        "next_obs": numbers[:, None] + 1.0,
        "terminated": numbers == numbers[-1],
        "truncated": torch.zeros(length, dtype=torch.bool),
    } | {name: torch.as_tensor(value).expand(length) for name, value in fields.items()}


def discounted(first, stop, gamma):
    return sum(gamma**i * reward_of(number) for i, number in enumerate(range(first, stop)))


def assert_drawn_by(numbers, masses):
    """Each number's count is within five standard deviations of what its mass says."""
    counts, total = collections.Counter(numbers.tolist()), sum(masses.values())
    assert counts.keys() <= masses.keys()
    for number, mass in masses.items():
        expected = len(numbers) * mass / total
        assert abs(counts[number] - expected) <= 5 * math.sqrt(expected) + 1, number


def assert_weighted_by(numbers, weights, masses, beta):
    expected = torch.tensor([masses[number] ** -beta for number in numbers.tolist()])
    torch.testing.assert_close(weights, expected / expected.max())


@pytest.mark.parametrize("n", [1, 3])
def test_combined_replay_has_the_newest_transition_and_uniform_others(options, n):
    buffer = combined.make(20, readers=[NStep(n, 0.9)], **options)
    steps = episode(0, 51)
    for t in range(50):
        buffer.add({name: values[t] for name, values in steps.items()})
        if t >= n - 1:
            assert [buffer.sample(size).number[0] for size in (1, 4)] == [t - n + 1] * 2
    assert_drawn_by(buffer.sample(DRAWS).number[1:], dict.fromkeys(range(30, 51 - n), 1))


@pytest.mark.parametrize("added", [30, 250])
def test_recent_experience_narrows_to_the_newest(options, added):
    buffer = recent_experience.make(100, **options)
    buffer.extend(episode(0, added))
    # 100 * 0.996 ** (1000 k / 50) is 100, 92.3, 44.9, 20.1 and 1.8.
    for k, span in {0: 100, 1: 92, 10: 44, 20: 20, 50: 5}.items():
        batch = recent_experience.sample(buffer, DRAWS, k, 50, eta=0.996, least=5)
        assert_drawn_by(batch.number, dict.fromkeys(range(max(added - span, 0), added), 1))


def test_loss_adjusted_priorities_are_clipped_and_have_no_weights(options):
    buffer, errors = loss_adjusted.make(5, **options), [0.0, -0.5, 1.0, -32.0, 243.0]
    loss_adjusted.update(buffer, buffer.get(buffer.extend(episode(0, 5))), torch.tensor(errors))
    batch = buffer.sample(DRAWS)
    assert_drawn_by(batch.number, dict(enumerate([1, 1, 1, 4, 9])))
    assert batch.weights.eq(1).all()


def test_rank_based_priorities_follow_a_power_law(options):
    buffer, ladder = rank_based.make(40, **options), torch.zeros(0, dtype=torch.float64)
    ids = buffer.extend(episode(0, 30))
    errors = torch.randn(30, generator=torch.Generator().manual_seed(0)) ** 3
    rank_based.update(buffer, ids, errors, ladder)
    ladder = rank_based.renew(buffer)
    order = sorted(range(30), key=lambda number: -abs(errors[number]))
    masses = {number: rank**-0.7 for rank, number in enumerate(order, 1)}
    batch = buffer.sample(DRAWS)
    assert_drawn_by(batch.number, masses)
    assert_weighted_by(batch.number, batch.weights, masses, 0.5)

    # Until the next renewal, a newcomer is first, and a new error is ranked among the old.
    buffer.extend(episode(30, 1))
    rank_based.update(buffer, ids[order[:1]], errors[order[8:10]].abs().mean()[None], ladder)
    assert_drawn_by(buffer.sample(DRAWS).number, masses | {30: 1, order[0]: 10**-0.7})


def test_r2d2_has_strided_slices_their_states_and_blended_priorities(options):
    buffer = r2d2.make(100, length=8, burn_in=4, stride=4, n_step=2, gamma=0.5, **options)
    episodes, masses = [range(18), range(18, 21), range(21, 33)], {}
    for steps in episodes:
        rows = episode(steps[0], len(steps))
        buffer.extend(rows | {"state": -rows["obs"]})
    batch = buffer.sample(200)
    r2d2.update(buffer, batch, batch.obs[:, 4:, 0] ** 2 - 100)
    for row, state in enumerate(r2d2.first_state(batch)):
        start = int(batch.number[row, 4])
        steps = next(each for each in episodes if start in each)
        real = [number for number in range(start - 4, start + 8) if number in steps]
        assert batch.number[row][batch.mask[row]].tolist() == real and state == -real[0]
        returns = [discounted(number, min(number + 2, steps.stop), 0.5) for number in real]
        assert batch.reward[row][batch.mask[row]].tolist() == returns
        errors = [abs(number**2 - 100) for number in real if number >= start]
        masses[start] = (0.9 * max(errors) + 0.1 * sum(errors) / len(errors)) ** 0.9
    assert sorted(masses) == [number for steps in episodes for number in steps[::4]]
    batch = buffer.sample(DRAWS)
    assert_drawn_by(batch.number[:, 4], masses)
    assert_weighted_by(batch.number[:, 4], batch.weights, masses, 0.6)


def test_dreamer_replays_fresh_slices_first_and_keeps_new_latents(options):
    buffer, queue, latents = dreamer.make(60, length=4, **options), collections.deque(), {}
    for t in range(50):
        for stream in range(3):
            number = 1000 * stream + t
            row = {"number": number, "step": t, "latent": 0.0}
            buffer.add(row | {"terminated": t % 7 == 6, "truncated": False}, stream)
            queue.extend([number - 3] * (t % 4 == 3))
        if t >= 3 and t % 2:
            batch = buffer.sample(2)
            fresh = [queue.popleft() for _ in range(min(2, len(queue)))]
            assert batch.number[: len(fresh), 0].tolist() == fresh
            assert batch.number.diff().eq(1).all()
            assert torch.equal(batch.is_first, batch.step % 7 == 0)
            numbers = batch.number.flatten().tolist()
            assert batch.latent.flatten().tolist() == [latents.get(n, 0) for n in numbers]
            dreamer.update(buffer, batch, torch.full((2, 4), float(t)))
            latents |= dict.fromkeys(numbers, t)
    starts = [1000 * stream + t for stream in range(3) for t in range(30, 47)]
    assert not queue
    assert_drawn_by(buffer.sample(DRAWS).number[:, 0], dict.fromkeys(starts, 1))


@pytest.mark.parametrize("readers", [[], [Slice(3, ends="cross")]], ids=["rows", "slices"])
def test_curious_replay_adds_a_fading_bonus_to_the_loss(options, readers):
    buffer, visits = curious.make(12, readers=readers, **options), collections.Counter()
    buffer.extend(episode(0, 12))
    for _ in range(15):
        batch = buffer.sample(16)  # more than there are rows, so some come twice
        curious.update(buffer, batch, -(batch.number.float() ** 2))
        visits.update(set(batch.number.flatten().tolist()))
    buffer.extend(episode(12, 1))
    masses = {n: 1e4 * 0.7 ** visits[n] + (n**2 + 0.01) ** 0.7 for n in range(1, 12)} | {12: 1e5}
    assert buffer.contents().curiosity.tolist() == pytest.approx(list(masses.values()))
    starts = buffer.sample(DRAWS).number.view(DRAWS, -1)[:, 0]
    assert_drawn_by(starts, {n: masses[n] for n in range(1, 11 if readers else 13)})


@pytest.mark.parametrize(
    ("updates", "n", "gamma"),
    [(0, 10, 0.97), (5000, 5, 1 - math.sqrt(0.03 * 0.003)), (10_000, 3, 0.997), (30_000, 3, 0.997)],
)
def test_bbf_anneals_the_horizon_and_the_discount(options, updates, n, gamma):
    buffer = bbf.make(50, **options)
    buffer.extend(episode(0, 30))
    batch = bbf.sample(buffer, 100, updates)
    for row, number in enumerate(batch.number.tolist()):
        stop = min(number + n, 30)
        assert batch.reward[row].item() == pytest.approx(discounted(number, stop, gamma), abs=1e-5)
        assert batch.discount[row].item() == pytest.approx(gamma**n * (stop < 30))
        assert batch.next_obs[row, :, 0].tolist() == [max(stop - i, 0) for i in (3, 2, 1, 0)]


def test_self_imitation_replays_what_beat_the_value(options):
    buffer = self_imitation.make(50, gamma=0.9, longest=12, **options)
    buffer.extend(episode(0, 12)), buffer.extend(episode(12, 7))
    batch = buffer.sample(500)
    self_imitation.update(buffer, batch, torch.full((500,), 4.0))
    returns = {n: discounted(n, 12 if n < 12 else 19, 0.9) for n in range(19)}
    assert batch["return"].tolist() == pytest.approx([returns[n] for n in batch.number.tolist()])
    assert 3 < sum(value > 4 for value in returns.values()) < 16
    masses = {n: (max(value - 4, 0) + 1e-6) ** 0.6 for n, value in returns.items()}
    assert_drawn_by(buffer.sample(DRAWS).number, masses)


@pytest.mark.parametrize("readers", [[], [FrameStack(4)]], ids=["rows", "frames"])
def test_dqfd_keeps_its_demonstrations_and_favours_them(options, readers):
    buffer = dqfd.make(30 + 3 * len(readers), n_step=3, gamma=0.5, readers=readers, **options)
    for first in range(0, 200, 10):
        buffer.extend(episode(first, 10, demo=first == 0))
    held = [*range(10), *range(180, 200)]
    assert buffer.contents().number.tolist() == held
    batch = buffer.sample(1000)
    returns = [discounted(n, min(n + 3, n // 10 * 10 + 10), 0.5) for n in batch.number.tolist()]
    assert batch.reward.tolist() == returns
    dqfd.update(buffer, batch, -(batch.number % 3).float())
    masses = {n: (n % 3 + (1 if n < 10 else 0.001)) ** 0.4 for n in held}
    batch = buffer.sample(DRAWS)
    assert_drawn_by(batch.number, masses)
    assert_weighted_by(batch.number, batch.weights, masses, 0.6)


def test_the_best_episodes_stay_whole(options):
    buffer, held, chance = best_episodes.make(60, **options), [], random.Random(0)
    for first in range(0, 12_000, 100):
        length = 60 if first == 500 else chance.randint(1, 15)
        score = chance.randint(-9, 9) + first // 500
        rewards = torch.tensor([float(score)] + [0] * (length - 1))
        best_episodes.add_episode(buffer, episode(first, length) | {"reward": rewards})
        kept = sorted(held)
        while kept and kept[0][0] < score and sum(n + 1 for *_, n in kept) + length + 1 > 60:
            del kept[0]
        if sum(n + 1 for *_, n in kept) + length + 1 <= 60:
            held = [*kept, (score, first, length)]
        expected = sorted(list(range(first, first + n)) for _, first, n in held)
        assert [each.number.tolist() for each in buffer.episodes()] == expected
    batch = buffer.sample(DRAWS)
    assert_drawn_by(batch.number, {number: 1 for steps in expected for number in steps})
    stacks = batch.number[:, None] - (batch.number[:, None] % 100).clamp(max=torch.arange(4))
    assert torch.equal(batch.obs[..., 0], stacks.flip(1).float())


def test_the_best_episodes_store_a_frame_once():
    buffer, frames = best_episodes.make(200), torch.zeros(10, 84, 84, dtype=torch.uint8)
    best_episodes.add_episode(buffer, episode(0, 10) | {"obs": frames, "next_obs": frames})
    assert buffer.nbytes < 1.2 * 200 * 84 * 84


def test_the_queue_gives_each_recent_rollout_once_and_in_order(options):
    buffer, queue, chance = rollout_queue.make(32, **options), [], random.Random(0)
    taken = dropped = 0
    for number in range(300):
        version = number // 10 - chance.randint(0, 3)
        buffer.add({"number": number, "version": version, "obs": torch.full((5, 2), number)})
        queue.append((number, version))
        if chance.random() < 0.4:
            batch = rollout_queue.take(buffer, 4, oldest_version=number // 10 - 2)
            recent = [entry for entry in queue if entry[1] >= number // 10 - 2]
            assert (batch is None) == (len(recent) < 4)
            if batch is not None:
                assert batch.obs[:, 0, 0].tolist() == [n for n, _ in recent[:4]]
                taken, dropped, queue = taken + 4, dropped + len(queue) - len(recent), recent[4:]
    assert taken > 100 and dropped > 50


def test_groups_are_drawn_whole_by_their_spread_until_they_are_stale(options):
    buffer, kept, chance = grpo.make(6, 3, **options), [], random.Random(0)
    assert grpo.sample(buffer, 4, 0) is None
    for number in range(40):
        rewards = [chance.choice([0.1, 0.1, 0.7, 2.0]) for _ in range(3)]
        tokens = [[number + 1] * chance.randint(0, 5) for _ in range(3)]
        logprobs = [[-1.0 - at] * len(each) for at, each in enumerate(tokens)]
        added = grpo.add_group(buffer, [number], tokens, logprobs, rewards, number // 2)
        assert added == (len(set(rewards)) > 1)
        kept = (kept + [(number, rewards, tokens, logprobs)] * added)[-6:]
        fresh = {group[0]: group[1:] for group in kept if group[0] // 2 >= number // 2 - 3}
        batch = grpo.sample(buffer, 9, number // 2 - 3)
        assert sorted(batch.prompt[:, 0, 0].tolist() if batch else []) == [*fresh]
        for at in range(len(fresh)):
            group = batch[at : at + 1]
            rewards, *wanted = fresh[group.prompt[0, 0, 0].item()]
            mean, deviation = statistics.mean(rewards), statistics.stdev(rewards)
            advantages = [(reward - mean) / deviation for reward in rewards]
            assert group.advantage[0].tolist() == pytest.approx(advantages, abs=1e-5)
            for name, rows in zip(("completion", "logprobs"), wanted, strict=True):
                pairs = zip(group[name][0].tolist(), group[f"{name}_length"][0], strict=True)
                assert [row[:length] for row, length in pairs] == rows
    spreads = {n: sum(abs(r - statistics.mean(g[0])) for r in g[0]) for n, g in fresh.items()}
    assert len(set(spreads.values())) > 1
    assert_drawn_by(buffer.sample(1, batches=2000).prompt[:, 0, 0, 0], spreads)


@pytest.mark.parametrize(
    ("logprobs", "rewards"),
    [([[0.0], []], [0, 1]), ([[0.0], [0.0]], [0, math.nan]), ([[0.0], [0.0]], [0, 1, 2])],
)
def test_a_group_that_does_not_fit_is_refused(logprobs, rewards):
    buffer = grpo.make(4, 2)
    with pytest.raises(ValueError, match="needs"):
        grpo.add_group(buffer, [1], [[2], [3]], logprobs, rewards, 0)
    assert not len(buffer)


def test_every_rule_is_in_the_manual_and_imports_only_public_names():
    page = (ROOT / "docs/cookbook.md").read_text(encoding="utf-8")
    files = sorted(ROOT.glob("tutorials/cookbook/*.py"))
    assert len(files) == 13
    for file in files:
        assert f"tutorials/cookbook/{file.name}" in page
        code = file.read_text(encoding="utf-8")
        assert set(re.findall(r"^(?:from|import) (\S+)", code, re.M)) <= {"rlblocks", "torch"}
        assert not re.search(r"\._\w", code)
