"""The networks of the built-in agents."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import pairwise
from typing import Any, Self

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn

from rlblocks.checks import real_number
from rlblocks.experiments.names import function_option
from rlblocks.learning import soft_update

Factory = Callable[[gym.Space, int], nn.Module]

_SMALLEST_IMAGE = 10  # A view of 7x7 cells is learned sooner by a perceptron.
# Channels, kernel and stride: MinAtar's layer, and from 36 pixels those of the DQN for Atari.
_SMALL_FILTERS = [(16, 3, 1)]
_LARGE_FILTERS, _LARGE_IMAGE = [(32, 8, 4), (64, 4, 2), (64, 3, 1)], 36


def build(
    space: gym.Space, outputs: int, hidden: Sequence[int], network: Factory | str | None
) -> nn.Module:
    """Maps observations `[n, ...]` of any dtype to `[n, outputs]`.

    That is `network(space, outputs)`, or by default layers of the sizes `hidden`, with
    convolutions before them for images. Raises ValueError if `network` gives something else.
    """
    if (factory := function_option("network", network)) is None:
        return _WithoutModes(Inputs(space), *_default_layers(space, outputs, hidden))
    if not isinstance(module := factory(space, outputs), nn.Module):
        raise ValueError(f"network must return a torch.nn.Module, got {type(module).__name__}")
    model = nn.Sequential(Inputs(space), module)
    wanted = f"network must map observations {[2, *(space.shape or ())]} to [2, {outputs}]"
    try:
        shape = copy.deepcopy(model)(torch.zeros(2, *(space.shape or ()))).shape
    except RuntimeError as error:
        raise ValueError(f"{wanted}: {error}") from error
    if shape != (2, outputs):
        raise ValueError(f"{wanted}, got {list(shape)}")
    return model


def is_image(space: gym.Space) -> bool:
    """Whether observations have a height and a width, and perhaps channels first or last."""
    shape = space.shape or ()
    if len(shape) == 2:
        return _has_pixels(space) and min(shape) >= _SMALLEST_IMAGE
    return len(shape) == 3 and min(_as_image(torch.empty(0, *shape)).shape[2:]) >= _SMALLEST_IMAGE


class Inputs(nn.Module):
    """Observations as float32, with pixels of 0 to 255 scaled to 0 to 1."""

    def __init__(self, space: gym.Space) -> None:
        super().__init__()
        self.shape, self.has_pixels = space.shape or (), _has_pixels(space)

    def forward(self, obs: Tensor) -> Tensor:
        obs = obs.reshape(len(obs), *self.shape or (1,)).float()
        return obs / 255 if self.has_pixels else obs


class Average:
    """`model` is a copy of a network whose weights follow it at `rate`; at 0, the network itself.

    Until there are `1 / rate` updates it is their plain mean, so the first weights do not linger.
    """

    def __init__(self, network: nn.Module, rate: float) -> None:
        self._network, self._rate = network, real_number("average_rate", rate, 0, 1)
        self.model = copy.deepcopy(network).requires_grad_(False) if rate else network
        self._updates = 0

    def update(self) -> None:
        if self._rate:
            self._updates += 1
            tau = max(self._rate, 1 / self._updates)
            soft_update(self._network, target_model=self.model, tau=tau)


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Networks built within start from `seed`, and torch's generator is left as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


@contextmanager
def acting(model: nn.Module) -> Iterator[None]:
    """No gradient, no dropout, and batch norm's running statistics."""
    was_training = model.training
    try:
        with torch.no_grad():
            model.eval()
            yield
    finally:
        model.train(was_training)


def adam(parameters: Any, learning_rate: float, device: torch.device) -> torch.optim.Adam:
    rate = real_number("learning_rate", learning_rate, 0, 1)
    return torch.optim.Adam(parameters, rate, fused=device.type in ("cpu", "cuda"))


def _default_layers(space: gym.Space, outputs: int, hidden: Sequence[int]) -> list[nn.Module]:
    shape, image = space.shape or (), is_image(space)
    layers: list[nn.Module] = [_Convolutions(shape) if image else nn.Flatten()]
    sizes = [layers[0](torch.zeros(1, *shape)).shape[1] if image else math.prod(shape), *hidden]
    for before, after in pairwise(sizes):
        # So wide an input makes Adam's steps large, which without the norm kills most units.
        wide = [_Dense(before, after), nn.LayerNorm(after)] if image else [nn.Linear(before, after)]
        layers += [*wide, nn.ReLU()]
    return [*layers, nn.Linear(sizes[-1], outputs)]


class _WithoutModes(nn.Sequential):
    """Layers that act as they train. Telling each its mode would take a tenth of a step."""

    def train(self, mode: bool = True) -> Self:
        return self


class _Dense(nn.Module):
    """`nn.Linear` with weights `[inputs, outputs]`, which a CPU multiplies up to twice as fast."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        usual = nn.Linear(inputs, outputs)
        self.weight, self.bias = nn.Parameter(usual.weight.detach().T.contiguous()), usual.bias

    def forward(self, features: Tensor) -> Tensor:
        return torch.addmm(self.bias, features, self.weight)


class _Convolutions(nn.Module):
    def __init__(self, shape: Sequence[int]) -> None:
        super().__init__()
        channels, *sides = _as_image(torch.empty(0, *shape)).shape[1:]
        self.layers = nn.Sequential()
        filters = _LARGE_FILTERS if min(sides) >= _LARGE_IMAGE else _SMALL_FILTERS
        for wider, kernel, stride in filters:
            self.layers.extend([nn.Conv2d(channels, wider, kernel, stride), nn.ReLU(inplace=True)])
            channels = wider

    def forward(self, obs: Tensor) -> Tensor:
        # Flattened with the channels last, which is how most images lie in memory.
        return self.layers(_as_image(obs)).permute(0, 2, 3, 1).flatten(1)


def _as_image(obs: Tensor) -> Tensor:
    """`[n, channels, height, width]`. The channels came first only if that axis is the shortest."""
    if obs.ndim == 3:
        return obs[:, None]
    return obs if obs.shape[1] < min(obs.shape[2:]) else obs.permute(0, 3, 1, 2)


def _has_pixels(space: Any) -> bool:
    return space.dtype == np.uint8 and np.max(getattr(space, "high", 0)) == 255
