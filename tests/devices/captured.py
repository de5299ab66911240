"""A captured step never goes stale. Run by name, with `--device sim` or `--device cuda`."""

import concurrent.futures

import pytest
import torch
from torch.utils._pytree import tree_map

import rlblocks as rl
from rlblocks import presets
from tests.behaviour.kit import captured, never_waiting
from tests.devices.cases import assert_same, build, every_preset, feed, learn, plain

STALE = "forget_graphs"  # which every refusal names


class Pair:
    """A whole step that is replayed on the device, and the same one that runs on the CPU."""

    def __init__(self, case, device):
        self.buffer, self.twin = build(case, device=device, max_streams=8), build(case)
        self.given, self.call = feed(0, device), 0
        self.step(self.buffer, self.given), self.step(self.twin, feed(0))
        self.capture()

    @staticmethod
    def step(buffer, given):
        return buffer.extend(*given), learn(buffer)

    def advance(self):
        self.call += 1
        tree_map(torch.Tensor.copy_, self.given, feed(self.call, self.buffer.device))

    def capture(self):
        self.advance()
        device = self.buffer.device.type
        self.result, self.replay = captured(lambda: self.step(self.buffer, self.given), device)
        self.compare()

    def go_on(self):
        self.advance()
        self.replay()
        self.compare()

    def compare(self):
        (ids, batch), expected = self.result, self.step(self.twin, feed(self.call))
        assert_same((ids.cpu(), plain(batch)), (expected[0], plain(expected[1])))
        assert_same(plain(self.buffer.contents()), plain(self.twin.contents()))


@every_preset
def test_a_whole_step_is_one_graph(case, device):
    pair = Pair(case, device)
    for _ in range(2):
        pair.go_on()
    pair.buffer.check()


def other_streams(buffer, steps, **carried):
    rows, streams = feed(0, steps=steps)
    rows |= {name: torch.full(streams.shape, value) for name, value in carried.items()}
    buffer.extend(rows, streams + 4)


def roll_back(buffer):
    state = buffer.state_dict()
    other_streams(buffer, 1)
    buffer.load_state_dict(state)


def draw_by_age(buffer):
    return buffer.sample(8, rl.DualSampler(5, 1.0)).ids.cpu()


CHANGES = {
    "higher streams": lambda buffer: other_streams(buffer, 1),
    "a larger call": lambda buffer: other_streams(buffer, 9),
    "carried priorities": lambda b: other_streams(b, 1, **dict.fromkeys(b.columns, 0.5)),
    "a cut": lambda buffer: buffer.end_episode([1]),
    "a removal": lambda buffer: buffer.remove(buffer.contents().ids[-2:]),
    "a new index": draw_by_age,
    "that index again": draw_by_age,
    "beta": lambda b: hasattr(b.sampler, "beta") and setattr(b.sampler, "beta", 0.9),
    "alpha": lambda b: hasattr(b.sampler, "beta") and setattr(b.sampler, "alpha", 0.9),
    "a load": roll_back,
    "a seed": lambda buffer: buffer.reseed(5),
    "clear": lambda buffer: buffer.clear(),
}
N_STEP = {"gamma": 0.9, "n_step": 3}
REFUSED = [
    (("prioritized", {}), {"alpha"}),
    (("prioritized", N_STEP | {"frame_stack": 2}), {"alpha"}),
    (("surprise", N_STEP), {"a larger call", "carried priorities"}),
    (("task_balanced", {"by": "task", "max_tasks": 4}), set()),
]


@pytest.mark.filterwarnings("ignore:a step's 'obs' is not")
@pytest.mark.parametrize(("case", "refused"), REFUSED, ids=lambda each: str(each)[:24])
def test_a_change_reaches_the_graph_or_is_refused(case, refused, device):
    pair = Pair(case, device)
    for name, change in CHANGES.items():
        if name in {*refused, "a removal"}:
            with pytest.raises(ValueError, match=STALE):
                change(pair.buffer)
        else:
            assert_same(change(pair.buffer), change(pair.twin))
        pair.go_on()
    with pytest.raises(ValueError, match=STALE):
        pair.buffer.to("cpu")
    pair.go_on()


def test_the_advice_of_a_refusal_works(device):
    pair = Pair(("prioritized", {}), device)
    pair.buffer.forget_graphs()
    for each in pair.buffer, pair.twin:
        each.sampler.alpha = 0.9
        each.remove([-1])
        learn(each)
    pair.capture()
    for each in pair.buffer, pair.twin:
        CHANGES["a removal"](each)
    pair.go_on()


def test_a_load_that_the_graph_would_miss_is_refused(device):
    pair, other = Pair(("prioritized", {}), device), build(("prioritized", {}))
    other.extend(*feed(0))
    with_alpha = other.state_dict()
    with_alpha["block_states"]["sampler"] |= {"alpha": 0.1, "beta": 0.1}
    other.remove(other.contents().ids[:1])
    for state in with_alpha, other.state_dict():
        with pytest.raises(ValueError, match=STALE):
            pair.buffer.load_state_dict(state)
        pair.go_on()


def one_step(device, width=1):
    rows = dict.fromkeys(["obs", "next_obs"], torch.zeros(1, width)) | {"reward": torch.ones(1)}
    rows |= dict.fromkeys(["terminated", "truncated"], torch.tensor([False]))
    return tree_map(lambda values: values.to(device), rows)


@pytest.mark.parametrize("preset", [presets.fifo, presets.reservoir])
def test_returns_stay_right_after_a_call_with_a_higher_stream(preset, device):
    buffer, rows = preset(50, gamma=1, n_step=2, device=device, seed=0), one_step(device)
    buffer.extend(rows)
    rows["reward"].fill_(100)
    _, replay = captured(lambda: buffer.extend(rows), device)
    buffer.extend(one_step(device), 4095)
    for _ in range(3):
        buffer.extend(one_step(device))
        replay()
    assert set(buffer.sample(200).reward.tolist()) == {101}


def test_streams_too_large_to_allow_for_are_refused(device):
    buffer, rows = presets.fifo(9, gamma=1, n_step=2, device=device), one_step(device, 2**16)
    buffer.extend(rows)
    captured(lambda: buffer.extend(rows), device)
    with pytest.raises(ValueError, match="room for 100 streams"):
        buffer.extend(rows, 99)
    assert len(buffer) == 2


def test_what_a_capture_cannot_hold_is_refused(device):
    on_host, new, used = (presets.prioritized(30, device=at) for at in ("cpu", device, device))
    delivered, (rows, streams) = presets.fifo(30, deliver_to=device), feed(0, device)
    for each in on_host, used, delivered:
        each.extend(*feed(0))
    for step, reason in [
        (lambda: delivered.sample(4), "from the host for ever"),
        (lambda: on_host.sample(4).to(device), "from the host for ever"),
        (lambda: used.extend(*feed(1)), "from the host for ever"),
        (lambda: used.extend(rows, [0] * len(streams)), "from the host for ever"),
        (lambda: new.extend(rows, streams), "once outside"),
        (lambda: used.sample(4, rl.DualSampler(5)), "once outside"),
        (lambda: used.sample(4, rl.PrioritizedSampler("surprise")), "once outside"),
        (lambda: used.sample(4, rl.MixedSampler([rl.UniformSampler()] * 2)), "once outside"),
    ]:
        with pytest.raises(ValueError, match=reason):
            captured(step, device)
    assert (len(new), len(used)) == (0, len(streams))


def test_a_sampler_that_comes_with_the_call_is_followed_too(device):
    buffer, twin = (build(("surprise", {}), device=at) for at in (device, "cpu"))
    sampler, other = (rl.PrioritizedSampler("surprise") for _ in range(2))
    for each, own in (buffer, sampler), (twin, other):
        each.extend(*feed(0))
        learn(each), each.sample(8, own)
    batch, replay = captured(lambda: buffer.sample(8, sampler), device)
    twin.sample(8, other)
    sampler.beta = other.beta = 1.0
    replay()
    assert_same(plain(batch), plain(twin.sample(8, other)))
    with pytest.raises(ValueError, match=STALE):
        sampler.eps = 1.0


def test_the_settings_of_a_sampler_of_slices_are_guarded(device):
    pair = Pair(("prioritized_slices", {"length": 3, "ends": "avoid"}), device)
    with pytest.raises(ValueError, match=STALE):
        pair.buffer.sampler.alpha = 0.9


def test_a_sample_after_clear_has_weights_of_0(device):
    buffer = presets.fifo(30, device=device)
    buffer.extend(*feed(0))
    batch, replay = captured(lambda: buffer.sample(4), device)
    buffer.clear()
    replay()
    for each in batch, buffer.sample(4):
        assert each.weights.tolist() == [0] * 4 and each.ids.tolist() == [-1] * 4
    with pytest.raises(ValueError, match="2 samples were taken when nothing was drawable"):
        buffer.check()


def test_other_threads_are_refused_as_a_graph_takes_no_lock(device):
    pair = Pair(("fifo", {}), device)
    with concurrent.futures.ThreadPoolExecutor(1) as other:
        for call in lambda: pair.buffer.sample(1), pair.buffer.state_dict:
            with pytest.raises(ValueError, match="another thread"):
                other.submit(call).result()
        pair.go_on()
        pair.buffer.forget_graphs()
        assert other.submit(len, pair.buffer).result() == 30


def test_a_bad_value_in_a_replay_is_heard_of_without_a_wait(device):
    buffer = presets.prioritized(30, device=device)
    ids, errors = buffer.extend(*feed(0))[:2], torch.full((2,), 3.0, device=device)
    _, replay = captured(lambda: buffer.update_items(ids, {"surprise": errors}), device)
    errors[:1].fill_(torch.nan)
    with pytest.raises(ValueError, match="priorities that were NaN"):
        for _ in range(9):
            with never_waiting(device):
                replay()
                buffer.check(wait=False)
            errors.cpu()  # lets the device catch up
    assert buffer.contents().surprise[:3].tolist() == [3, 3, 1]
