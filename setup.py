"""The C++ extension. Without a compiler the package installs all the same, and runs on torch."""

import sys
from pathlib import Path

from setuptools import Extension, setup

FOLDER = Path("rlblocks/kernels/native_kernels")
# A fused multiply-add would round otherwise than torch does.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"]

setup(
    ext_modules=[
        Extension(
            "rlblocks.kernels.native_kernels._compiled",
            [(FOLDER / "module.cpp").as_posix()],
            depends=sorted(header.as_posix() for header in FOLDER.glob("*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["/std:c++17", "/O2"] if sys.platform == "win32" else FLAGS,
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
