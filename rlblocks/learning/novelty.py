"""How unlike earlier observations new ones are."""

from typing import Any

import torch
from torch import Tensor


def novelty(new: Any, old: Any) -> Tensor:
    """The distance `[]` from observations `new` `[n, ...]` to their nearest in `old` `[m, ...]`.

    It is the mean squared distance, in units of that between two of `new`, or of theirs from zeros
    if that is less. So it is 0 for what has been seen, and about 1 or more for a task that shares
    nothing with the old ones. It takes `n * m` numbers of memory. Raises ValueError for shapes that
    differ, n under 2, or m of 0.
    """
    new, old = torch.as_tensor(new), torch.as_tensor(old)
    if (
        new.shape[1:] != old.shape[1:]
        or min(new.ndim, old.ndim) < 1
        or len(new) < 2
        or not len(old)
    ):
        raise ValueError(
            "new and old must be at least 2 and 1 observations of one shape, "
            f"got {list(new.shape)} and {list(old.shape)}"
        )
    new, old = (each.detach().reshape(len(each), -1).to(new.device).double() for each in (new, old))
    nearest = (new - old[torch.cdist(new, old).argmin(1)]).square().sum(1).mean()
    # A blank screen is nearer to a sparse one than two of those are, and has nothing in common.
    unit = torch.minimum(2 * new.var(0).sum(), new.square().sum(1).mean())
    return torch.where(nearest > 0, nearest / unit, 0.0).float()
