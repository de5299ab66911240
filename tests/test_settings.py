"""A setting that is assigned takes effect, or raises and names the right place."""

import inspect

import pytest
import torch

import rlblocks as rl

FIXED = [
    (rl.AgePriority(), "half_life"),
    (rl.RewardPriority(), "field"),
    (rl.SurprisePriority(), "initial"),
    (rl.CoveragePriority(), "field"),
    (rl.ActionCoveragePriority(), "obs"),
    (rl.HashPriority(), "ignore"),
    (rl.MergedPriority("hash"), "combine"),
    (rl.Reservoir(), "segment"),
    (rl.DropLowest("p"), "keep_newest"),
    (rl.TaskBalanced("p"), "max_tasks"),
    (rl.MergeAlike("hash", "p"), "keep_newest"),
    (rl.MergingReservoir(3), "keep_newest"),
    (rl.PrioritizedSampler("p"), "normalize"),
    (rl.DualSampler(3), "share"),
    (rl.TaskSampler(), "field"),
    (rl.CountSampler("count"), "alpha"),
    (rl.PrioritizedSliceSampler("p", 4), "slice_reader"),
    (rl.MixedSampler([rl.UniformSampler()]), "samplers"),
    (rl.Mix([rl.Buffer(2)]), "buffers"),
]
WITHOUT = [rl.FIFO(), rl.RandomPriority(), rl.UniformSampler(), rl.SamplerWithoutReplacement()]


@pytest.mark.parametrize(("owner", "name"), FIXED, ids=lambda each: type(each).__name__)
def test_a_fixed_setting_says_what_to_build(owner, name):
    with pytest.raises(AttributeError, match=f"build a new {type(owner).__name__}"):
        setattr(owner, name, getattr(owner, name))


@pytest.mark.parametrize("owner", [*(owner for owner, _ in FIXED), *WITHOUT], ids=repr)
def test_an_unknown_setting_is_refused(owner):
    with pytest.raises(AttributeError, match="no setting 'gamma'"):
        owner.gamma = 0.5


def test_a_setting_of_a_part_names_the_part():
    with pytest.raises(AttributeError, match=r"samplers\[i\]\.beta"):
        rl.MixedSampler([rl.PrioritizedSampler("p")]).beta = 0.7
    with pytest.raises(AttributeError, match=r"buffers\[i\]\.sampler\.beta"):
        rl.Mix([rl.Buffer(2)]).beta = 0.7
    with rl.prefetch([]) as batches, pytest.raises(AttributeError, match=r"prefetch\(source, dep"):
        batches.depth = 4


def test_a_prioritized_slice_sampler_takes_the_settings_of_its_starts():
    buffer = rl.presets.prioritized_slices(20, 1, ends="pad", seed=0)
    buffer.extend({"x": torch.arange(20), "terminated": [True] * 20, "truncated": [False] * 20})
    buffer.sampler.stratified = False
    assert len(buffer.sample(20).x.unique()) < 20
    buffer.sampler.replace = False
    assert len(buffer.sample(20).x.unique()) == 20
    with pytest.raises(AttributeError, match="build a new PrioritizedSliceSampler"):
        buffer.sampler.length = 2


def test_a_subclass_keeps_its_own_attributes():
    mix = type("Named", (rl.Mix,), {})([rl.Buffer(2)])
    mix.name = "offline"
    assert mix.name == "offline"


def test_a_batch_is_changed_by_replace():
    batch = rl.Batch({"obs": torch.zeros(2), "self": 1}, torch.arange(2), torch.ones(2))
    with pytest.raises(AttributeError, match=r"batch\.replace\(obs=\.\.\.\)"):
        batch.obs = torch.ones(2)
    new = batch.replace(obs=torch.ones(2), goal=batch.obs, self=2, weights=torch.zeros(2))
    assert list(new.fields) == ["obs", "self", "goal"] and new.ids is batch.ids
    assert (new.obs.sum(), new.goal.sum(), new.self, new.weights.sum()) == (2, 0, 2, 0)
    assert (list(batch.fields), batch.obs.sum(), batch.weights.sum()) == (["obs", "self"], 0, 2)
    named_alike = rl.Batch({"weights": 1}, batch.ids, batch.weights).replace(weights=2)
    assert named_alike["weights"] == 2 and named_alike.weights is batch.weights


def test_a_mix_takes_the_arguments_of_a_buffer():
    def arguments(method):
        return [(p.name, p.kind, p.default) for p in inspect.signature(method).parameters.values()]

    both = [n for n, _ in inspect.getmembers(rl.Mix, inspect.isfunction) if n[0] != "_"]
    both = [name for name in both if hasattr(rl.Buffer, name)]
    assert len(both) >= 7
    for name in both:
        assert arguments(getattr(rl.Mix, name)) == arguments(getattr(rl.Buffer, name)), name
