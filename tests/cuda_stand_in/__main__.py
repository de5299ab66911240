"""Builds the runtime for this environment's torch, and starts a module on it."""

import os
import re
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

from tests.cuda_stand_in import LIBRARY

PACKAGES = Path(sysconfig.get_path("purelib"))
SOURCE = Path(__file__).with_name("runtime.c")
# What is looked up by name, and so is missing from torch's list of imports.
LOOKED_UP = """__cudaInitModule cuInit cuCtxGetLimit cuCtxSetLimit cuCtxSetCurrent cuModuleUnload
    cuDevicePrimaryCtxRetain cuFuncSetAttribute cuFuncSetCacheConfig cuOccupancyMaxActiveClusters"""


def built():
    library = Path(sys.prefix, "cuda_stand_in", "libcuda.so.1")
    if library.exists() and library.stat().st_mtime > SOURCE.stat().st_mtime:
        return library
    if not (PACKAGES / "torch/lib/libtorch_cuda.so").exists():
        sys.exit("The stand-in needs torch's CUDA build for Linux: run `make test-cuda`.")
    listing = ["nm", "--dynamic", "--undefined-only", *PACKAGES.glob("torch/lib/*.so")]
    imported = re.findall(r" (_*cuda\w+)", subprocess.check_output(listing, text=True))
    library.parent.mkdir(exist_ok=True)
    others = library.with_name("others.c")  # succeed and do nothing, unless the source has them
    stub = "__attribute__((weak)) int {}(void) {{ return 0; }}\n"
    others.write_text("".join(map(stub.format, {*imported, *LOOKED_UP.split()})))
    headers = [f"-I{PACKAGES}/{at}/include" for at in ("nvidia/cu13", "triton/backends/nvidia")]
    options = "-O1", "-Wall", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"
    subprocess.run(["cc", *options, *headers, SOURCE, others, "-o", library], check=True)
    return library


if len(sys.argv) < 2:
    sys.exit(sys.modules[__package__].__doc__)
if LIBRARY is None:
    library = built()
    environment = {
        "CUDA_STAND_IN": str(library),
        "LD_PRELOAD": str(library),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "PYTEST_PLUGINS": "tests.cuda_stand_in.values",  # for a pytest that the module starts
    }
    os.execve(sys.executable, sys.orig_argv, os.environ | environment)

import tests.cuda_stand_in.values  # noqa: E402, F401

del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
