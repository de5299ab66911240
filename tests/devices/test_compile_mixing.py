"""Mixed and distinct draws compile to one graph, which serves every later step."""

import pytest
import torch

import rlblocks as rl


def holding(sampler):
    buffer = rl.Buffer(40, priorities={"p": rl.SurprisePriority()}, sampler=sampler, seed=0)
    buffer.extend({"k": torch.arange(40), "p": torch.arange(1.0, 41)})
    return buffer


SOURCES = {
    "uniform": lambda: holding(rl.UniformSampler(replace=False)),
    "prioritized": lambda: holding(rl.PrioritizedSampler("p", replace=False)),
    "samplers": lambda: holding(
        rl.MixedSampler([rl.UniformSampler(), rl.PrioritizedSampler("p")], [1, 2])
    ),
    "buffers": lambda: rl.Mix([holding(rl.UniformSampler()), holding(rl.PrioritizedSampler("p"))]),
}


@pytest.mark.parametrize("name", SOURCES)
def test_one_graph_draws_new_batches(name):
    torch.compiler.reset()
    source = SOURCES[name]()
    source.sample(20)
    step = torch.compile(lambda: source.sample(20), fullgraph=True, backend="aot_eager")
    first = step()
    with torch.compiler.set_stance("fail_on_recompile"):
        second = step()
    assert (
        not torch.equal(first.k, second.k) and 0 < second.weights.min() <= second.weights.max() <= 1
    )
    assert torch.equal(source.get(second.ids).k, second.k)
    if name in ("uniform", "prioritized"):
        assert len(second.k.unique()) == 20
