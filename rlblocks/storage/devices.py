"""Which devices can hold a buffer, and the way onto them."""

import torch

_MOST_PINNED = 2**26  # torch keeps pinned memory for reuse, so a whole data set takes none


def usable_device(device: torch.device | str) -> torch.device:
    """`device` with its index. Raises `ValueError` if it is absent or has no float64."""
    try:
        found = torch.empty(0, device=device).device
    except MemoryError:
        raise
    except Exception as error:  # torch raises many kinds, AssertionError among them
        reason = str(error).partition("\n")[0][:200]
        raise ValueError(f"device {str(device)!r} is not available here: {reason}") from error
    return found


def require_float64(device: torch.device) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError) as error:
        raise ValueError(
            f"device {str(device)!r} has no float64, which priorities and their sums need; "
            f'keep the buffer on the CPU and pass deliver_to="{device.type}"'
        ) from error


def moved(values: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`values` on `device`. A plain copy from the host would wait for all that CUDA has queued."""
    if values.is_meta and device.type != "meta":
        raise TypeError('a tensor on the device "meta" has no values to store')
    uploads = device.type == "cuda" and values.is_cpu
    if not uploads or torch.compiler.is_dynamo_compiling() or values.nbytes > _MOST_PINNED:
        return values.to(device)
    # Memory that is pinned already is copied too, as its owner may reuse it at once.
    staged = torch.empty(values.shape, dtype=values.dtype, device="cpu", pin_memory=True)
    return staged.copy_(values).to(device, non_blocking=True)


def release_later(*tensors: object) -> None:
    """Keeps CUDA memory that is about to be dropped from reuse until the current stream is done."""
    for tensor in tensors:
        if isinstance(tensor, torch.Tensor) and tensor.is_cuda:
            tensor.record_stream(torch.cuda.current_stream(tensor.device))
