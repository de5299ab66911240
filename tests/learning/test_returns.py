import pytest
import torch

from rlblocks.learning import blend_errors, generalized_advantages, lambda_returns


def rollout(seed, steps=30, envs=3):
    generator = torch.Generator().manual_seed(seed)
    rewards, values, finals = torch.randn(3, steps, envs, generator=generator, dtype=torch.float64)
    terminated, truncated = torch.rand(2, steps, envs, generator=generator) < 0.15
    next_values = torch.where(terminated | truncated, finals, values.roll(-1, 0))
    return rewards, values, next_values, terminated, truncated


@pytest.mark.parametrize("lam", [0.0, 0.6, 1.0])
def test_advantages_are_the_discounted_sum_of_td_errors(lam):
    rewards, values, next_values, terminated, truncated = tensors = rollout(0)
    errors = rewards + 0.9 * next_values * ~terminated - values
    expected = torch.zeros_like(rewards)
    for env in range(3):
        for start in range(30):
            for step in range(start, 30):
                expected[start, env] += (0.9 * lam) ** (step - start) * errors[step, env]
                if terminated[step, env] or truncated[step, env]:
                    break
    torch.testing.assert_close(generalized_advantages(*tensors, 0.9, lam), expected)


@pytest.mark.parametrize(
    ("flag", "expected"), [(0, [1.5, 1.0, 105.0]), (1, [1 + 0.5 * 6, 6.0, 105.0])]
)
def test_termination_differs_from_truncation(flag, expected):
    flags = torch.zeros(2, 3)
    flags[flag, 1] = 1
    returns = lambda_returns(torch.tensor([1, 1, 100]), torch.full((3,), 10.0), *flags, 0.5, 1)
    assert returns.tolist() == expected


def test_inputs_are_untouched_and_terminal_values_ignored():
    rewards, _, next_values, terminated, truncated = rollout(1)
    before = rewards.clone()
    spoiled = next_values.masked_fill(terminated, torch.nan).requires_grad_()
    returns = lambda_returns(rewards, spoiled, terminated, truncated)
    assert torch.equal(returns, lambda_returns(rewards, next_values, terminated, truncated))
    assert torch.equal(rewards, before)
    assert not returns.requires_grad


def test_shapes_are_never_broadcast():
    rewards, values, *rest = rollout(2, envs=1)
    with pytest.raises(ValueError, match="values must have the shape"):
        generalized_advantages(rewards, values[:, 0], *rest)
    with pytest.raises(ValueError, match="lam"):
        lambda_returns(rewards, *rest, lam=95)


def test_blend_errors():
    errors = torch.tensor([[1.0, -4.0, 1.0], [2.0, 4.0, torch.nan], [9.0, 9.0, 9.0]])
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [0, 0, 0]])
    assert blend_errors(errors, 0.5, mask).tolist() == [3.0, 3.5, 0.0]
    assert blend_errors(errors[:1]).item() == pytest.approx(0.9 * 4 + 0.1 * 2)
    with pytest.raises(ValueError, match="mask has shape"):
        blend_errors(errors, mask=mask[:, :1])
    with pytest.raises(ValueError, match=r"\[batch, length\]"):
        blend_errors(errors[0])
