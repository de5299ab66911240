"""Updates of a target network."""

import torch
from torch import Tensor, nn

from rlblocks.checks import real_number


def hard_update(model: nn.Module, *, target_model: nn.Module) -> None:
    """Copies the parameters and buffers of `model` into `target_model`.

    Raises ValueError, and changes nothing, if their names or shapes differ.
    """
    with torch.no_grad():
        for source, target in _pairs(model, target_model):
            target.copy_(source)


def soft_update(model: nn.Module, *, target_model: nn.Module, tau: float = 0.005) -> None:
    """Moves the parameters and buffers of `target_model` the share `tau` of the way to `model`.

    Integer buffers, such as batch norm's counter, are copied. Raises ValueError, and changes
    nothing, if names or shapes differ or `tau` is not from 0 to 1.
    """
    real_number("tau", tau, 0, 1)
    with torch.no_grad():
        for source, target in _pairs(model, target_model):
            if target.is_floating_point() or target.is_complex():
                target.lerp_(source.to(target), tau)
            else:
                target.copy_(source)


def _pairs(model: nn.Module, target_model: nn.Module) -> list[tuple[Tensor, Tensor]]:
    # Unlike state_dict(), these list a tied weight once, so that it is moved once.
    sources, targets = (
        dict([*module.named_parameters(), *module.named_buffers()])
        for module in (model, target_model)
    )
    if unmatched := sorted(sources.keys() ^ targets.keys()):
        raise ValueError(f"only one of model and target_model has {', '.join(unmatched)}")
    for name, source in sources.items():
        if source.shape != targets[name].shape:
            raise ValueError(
                f"{name} has shape {list(source.shape)} in model "
                f"but {list(targets[name].shape)} in target_model"
            )
    return [(source, targets[name]) for name, source in sources.items()]
