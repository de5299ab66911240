"""The CPU back end: the functions of `torch_kernels`, run by numba on the same tensors.

Tensors come in contiguous, with the dtype that the specification states. A kernel that has no loop
of its own is torch's.
"""

# ruff: noqa: F403
# mypy: disable-error-code="assignment"
from rlblocks.kernels.torch_kernels import *  # isort: skip
from rlblocks.kernels.numba_kernels.alike import *
from rlblocks.kernels.numba_kernels.drawing import *
from rlblocks.kernels.numba_kernels.fused import *
from rlblocks.kernels.numba_kernels.placing import *
from rlblocks.kernels.numba_kernels.rows import *
from rlblocks.kernels.numba_kernels.stacks import *
from rlblocks.kernels.numba_kernels.steps import *
from rlblocks.kernels.numba_kernels.waiting import *

NAME = "numba"
PACKS_ROWS = True
