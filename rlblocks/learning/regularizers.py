"""Ways to keep a model's parameters useful for earlier tasks."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn


class EWC:
    """Elastic weight consolidation (Kirkpatrick et al., 2017) for any `model`.

    `penalty()` is the sum over the consolidated tasks k and the parameters i of
    `strength / 2 * F[k, i] * (theta[i] - theta[k, i]) ** 2`. The tasks' terms are folded into one,
    so memory and time do not grow with their number. Raises ValueError for a negative `strength`,
    or a model with nothing to train.
    """

    def __init__(self, model: nn.Module, strength: float = 1.0) -> None:
        if not 0 <= strength < math.inf:
            raise ValueError(f"strength must be finite and at least 0, got {strength!r}")
        self.model, self.strength = model, strength
        _trainable(model)
        # By parameter, stacked: the summed Fisher information, the penalty's lowest point, and
        # its height there.
        self._terms: dict[str, Tensor] = {}

    def consolidate(self, log_likelihoods: Iterable[Tensor]) -> None:
        """Ends a task: holds the parameters to their present values from now on.

        `log_likelihoods` has one scalar for each sample, computed by the model with gradient: a
        tensor `[samples]`, or a generator, which is faster and needs less memory. The mean of
        their squared gradients is the Fisher information F. The parameters' `grad` is untouched.
        Raises ValueError, and changes nothing, if there is no sample or F is not finite.
        """
        parameters = _trainable(self.model)
        sums = [torch.zeros_like(p, dtype=_wide(p)) for p in parameters.values()]
        samples = 0
        for term in log_likelihoods:
            for total, gradient in zip(sums, _gradients(term, parameters), strict=True):
                total.add_(gradient.to(total).square())
            samples += 1
        if not samples or not all(total.isfinite().all() for total in sums):
            raise ValueError("consolidate needs at least one sample, and finite gradients")
        for (name, parameter), total in zip(parameters.items(), sums, strict=True):
            fisher, now = total / samples, parameter.detach().to(total)
            held, centre, height = self._terms.get(name, now.new_zeros(3, *now.shape)).to(now)
            share = torch.where(fisher > 0, fisher / (held + fisher), 0.0)
            height = height + held * share * (now - centre).square()
            self._terms[name] = torch.stack([held + fisher, centre.lerp(now, share), height])

    def penalty(self) -> Tensor:
        """The loss `[]` to add; 0 until the first `consolidate`."""
        parameters = dict(self.model.named_parameters())
        # Part of the graph even so, since a caller may run `backward` on it alone.
        total = next(iter(_trainable(self.model).values())).flatten()[:0].sum()
        for name, terms in self._terms.items():
            fisher, centre, height = terms.to(parameters[name].device)
            total = total + (fisher * (parameters[name] - centre).square()).sum() + height.sum()
        return self.strength / 2 * total

    def state_dict(self) -> dict[str, Tensor]:
        """A copy of what was consolidated, by the parameter's name."""
        return {name: terms.clone() for name, terms in self._terms.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Raises ValueError, and changes nothing, if `state` is not of a model like this one."""
        shapes = {name: (3, *p.shape) for name, p in self.model.named_parameters()}
        for name, terms in state.items():
            if not isinstance(terms, Tensor) or terms.shape != shapes.get(name):
                raise ValueError(f"the state's {name!r} fits no parameter of the model")
        self._terms = {name: terms.clone() for name, terms in state.items()}


def agem_project(model: nn.Module, reference_loss: Tensor) -> None:
    """A-GEM (Chaudhry et al., 2019): call it between `backward` and the optimizer's step.

    With g the parameters' `grad`, and r the gradient of `reference_loss` `[]`, a loss on earlier
    tasks, g becomes `g - (g . r) / (r . r) * r` if `g . r` is negative. Nothing is read back from
    the device. Raises ValueError if no parameter has a gradient yet.
    """
    parameters = _trainable(model)
    if all(parameter.grad is None for parameter in parameters.values()):
        raise ValueError("no parameter has a gradient: call backward before agem_project")
    pairs = []
    for p, r in zip(parameters.values(), _gradients(reference_loss, parameters), strict=True):
        p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
        pairs.append((p.grad, r.to(_wide(r))))
    overlap = torch.stack([(g * r).sum() for g, r in pairs]).sum()
    length = torch.stack([r.square().sum() for _, r in pairs]).sum()
    scale = torch.where((overlap < 0) & (length > 0), overlap / length, 0.0)
    for g, r in pairs:
        g.sub_(scale * r)


def _trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
    if not parameters:
        raise ValueError("the model has no parameter that requires a gradient")
    return parameters


def _gradients(scalar: Tensor, parameters: Mapping[str, Tensor]) -> list[Tensor]:
    if not (isinstance(scalar, Tensor) and scalar.numel() == 1 and scalar.requires_grad):
        raise ValueError(f"expected one number that the model computed with gradient, got {scalar}")
    found = torch.autograd.grad(
        scalar, [*parameters.values()], retain_graph=True, materialize_grads=True
    )
    return [gradient.to_dense() for gradient in found]


def _wide(values: Tensor) -> torch.dtype:
    return torch.promote_types(values.dtype, torch.float32)
