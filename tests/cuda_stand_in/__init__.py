"""Runs torch's CUDA build without a GPU: `python -m tests.cuda_stand_in MODULE [ARGUMENT ...]`.

Torch's own host code then decides which dtypes an operation takes, what waits, what a capture
allows and what the compiler emits. `runtime.c` answers its calls, and `values.py` computes on the
CPU what the kernels would have. Neither shows a kernel's arithmetic, races or timings, and kernels
that Triton compiles are counted but give no values.
"""

import os

LIBRARY = os.environ.get("CUDA_STAND_IN")
"""The path of the runtime, in a process that runs on it."""
