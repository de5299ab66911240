"""`reduce=` gives the same on every device, for every dtype that it takes."""

import pytest
import torch

from tests.behaviour.kit import as_cuda_would

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"


@pytest.mark.parametrize("name", DTYPES.split())
@pytest.mark.parametrize(("reduce", "expected"), [("max", [1, 1, 1, 0]), ("add", [2, 2, 1, 0])])
def test_a_reduction_of_a_field(kit, name, reduce, expected):
    dtype = getattr(torch, name)
    buffer = kit.buffer(4, fields={"x": dtype})
    ids = buffer.extend({"x": torch.tensor([1, 0, 1, 0], dtype=dtype)})
    values = torch.tensor([1, 1, 1, 0, 0, 0], dtype=dtype)
    ids = ids[[0, 1, 1, 1, 2, 3]]
    with as_cuda_would(kit.device):
        buffer.update_items(ids, {"x": values}, reduce=reduce)
    assert torch.equal(buffer.contents().x, torch.tensor(expected, dtype=dtype))
