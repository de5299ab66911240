"""A small network and Adam, without autograd.

At this size autograd and torch.optim take more than twice as long as the arithmetic itself.
"""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor


class Perceptron:
    """Linear layers of the given `sizes` with ReLU between them, initialized as torch's are.

    `parameters` and `gradient` are flat; `layers` holds (weight `[in, out]`, bias) views of them.
    """

    def __init__(self, sizes: Sequence[int], seed: int) -> None:
        shapes = [(inputs + 1, outputs) for inputs, outputs in pairwise(sizes)]
        self.parameters, self.gradient = torch.zeros(2, sum(map(math.prod, shapes)))
        self.layers = _split(self.parameters, shapes)
        self._gradients = _split(self.gradient, shapes)
        generator = torch.Generator().manual_seed(seed)
        for weight, bias in self.layers:
            bound = len(weight) ** -0.5
            weight.uniform_(-bound, bound, generator=generator)
            bias.uniform_(-bound, bound, generator=generator)

    def forward(self, inputs: Tensor) -> list[Tensor]:
        """The input `[n, size]` of every layer, and last the output."""
        features = [inputs]
        for weight, bias in self.layers:
            if len(features) > 1:
                features[-1].relu_()
            features.append(torch.addmm(bias, features[-1], weight))
        return features

    def backward(self, features: list[Tensor], slope: Tensor) -> None:
        """Sets `gradient`, given the loss's `slope` `[m, size]` at the first m outputs."""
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
        self._mean, self._square, self._scale = torch.zeros(3, len(network.parameters))

    def step(self) -> None:
        self._steps += 1
        # Without this the moments of unused weights decay into subnormal numbers, which are slow.
        gradient = self._network.gradient.add_(1e-15)
        self._mean.lerp_(gradient, 0.1)
        self._square.mul_(0.999).addcmul_(gradient, gradient, value=0.001)
        correction = math.sqrt(1 - 0.999**self._steps)
        torch.sqrt(self._square, out=self._scale).add_(1e-8 * correction)
        size = self._learning_rate * correction / (1 - 0.9**self._steps)
        self._network.parameters.addcdiv_(self._mean, self._scale, value=-size)


def _split(flat: Tensor, shapes: list[tuple[int, int]]) -> list[tuple[Tensor, Tensor]]:
    parts = flat.split([math.prod(shape) for shape in shapes])
    matrices = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
    return [(matrix[:-1], matrix[-1]) for matrix in matrices]
