"""A small network and Adam, with a backward pass that needs no autograd.

At this size autograd and torch.optim make an update take about half as long again.
"""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn


class Perceptron(nn.Module):
    """Linear layers of the given `sizes` with ReLU between them, initialized as torch's are.

    Calling it is differentiable, as for any module. `features` and `backward` are the fast way.
    `weights` is its one, flat parameter; `layers` holds (weight `[in, out]`, bias) views of it.
    """

    def __init__(self, sizes: Sequence[int], seed: int, device: torch.device | str = "cpu") -> None:
        super().__init__()
        self._shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
        weights = torch.zeros(sum(map(math.prod, self._shapes)))
        generator = torch.Generator().manual_seed(seed)
        for weight, bias in _split(weights, self._shapes):
            bound = len(weight) ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
            bias.uniform_(-bound, bound, generator=generator)
        self.weights = nn.Parameter(weights.to(device))
        self._make_views()

    def _make_views(self) -> None:
        self.gradient = self.weights.grad = torch.zeros_like(self.weights)
        self.layers = _split(self.weights.detach(), self._shapes)
        self._gradients = _split(self.gradient, self._shapes)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._make_views()  # A copied parameter shares no memory with the copied views.

    def forward(self, obs: Tensor) -> Tensor:
        """The outputs `[n, size]` for `obs` `[n, ...]` of any dtype."""
        values = obs.to(self.weights).reshape(len(obs), -1)
        for index, (weight, bias) in enumerate(_split(self.weights, self._shapes)):
            values = torch.addmm(bias, values.relu() if index else values, weight)
        return values

    def features(self, inputs: Tensor) -> list[Tensor]:
        """The input `[n, size]` of every layer, and last the output, without gradient."""
        features = [inputs]
        for weight, bias in self.layers:
            if len(features) > 1:
                features[-1].relu_()
            features.append(torch.addmm(bias, features[-1], weight))
        return features

    def backward(self, features: list[Tensor], slope: Tensor) -> None:
        """Sets `gradient`, given the loss's `slope` `[m, size]` at the first m outputs."""
        self.weights.grad = self.gradient  # so that other losses add to it
        for index in reversed(range(len(self.layers))):
            inputs = features[index][: len(slope)]
            weight_gradient, bias_gradient = self._gradients[index]
            torch.mm(inputs.T, slope, out=weight_gradient)
            torch.sum(slope, 0, out=bias_gradient)
            if index:
                slope = torch.mm(slope, self.layers[index][0].T).mul_(inputs.sign())


class Adam:
    """torch.optim.Adam at its default betas and epsilon, for a `Perceptron`."""

    def __init__(self, network: Perceptron, learning_rate: float) -> None:
        self._network, self._learning_rate, self._steps = network, learning_rate, 0
        self._mean, self._square, self._scale = network.gradient.new_zeros(3, len(network.weights))

    def step(self) -> None:
        self._steps += 1
        # Without this the moments of unused weights decay into subnormal numbers, which are slow.
        gradient = self._network.gradient.add_(1e-15)
        self._mean.lerp_(gradient, 0.1)
        self._square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        correction = math.sqrt(1 - 0.999**self._steps)
        torch.sqrt(self._square, out=self._scale).add_(1e-8 * correction)
        size = self._learning_rate * correction / (1 - 0.9**self._steps)
        self._network.weights.detach().addcdiv_(self._mean, self._scale, value=-size)


def _split(flat: Tensor, shapes: list[tuple[int, int]]) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    matrices = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
    return [(matrix[:-1], matrix[-1]) for matrix in matrices]
