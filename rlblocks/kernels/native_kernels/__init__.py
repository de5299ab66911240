"""The CPU's kernels: `torch_kernels`, with a C++ twin in place of each that a step waits for."""

from rlblocks.kernels.torch_kernels import *  # noqa: F403

# isort: split
from rlblocks.kernels.native_kernels._compiled import *  # noqa: F403

NAME = "native"
PACKS_ROWS = True
KEEPS_LISTS = True
