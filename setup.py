"""The C++ extension. Without a compiler the package installs all the same, and runs on torch.

With RLBLOCKS_REQUIRE_EXTENSION=1, a failure to build it fails the installation instead.
"""

import os
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

FOLDER = Path("rlblocks/kernels/native_kernels")
# A fused multiply-add would round otherwise than torch does.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=off"]
MSVC_FLAGS = ["/std:c++17", "/O2", "/permissive-"]


class BuildAfresh(build_ext):
    """If the build fails, an earlier one of other sources must not be installed in its place."""

    def build_extension(self, extension: Extension) -> None:
        Path(self.get_ext_fullpath(extension.name)).unlink(missing_ok=True)
        super().build_extension(extension)


extension = Extension(
    "rlblocks.kernels.native_kernels._compiled",
    [(FOLDER / "module.cpp").as_posix()],
    depends=sorted(header.as_posix() for header in FOLDER.rglob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    extra_compile_args=MSVC_FLAGS if sys.platform == "win32" else FLAGS,
    py_limited_api=True,
    optional=os.environ.get("RLBLOCKS_REQUIRE_EXTENSION") != "1",
)
# Free-threaded Python lacks the stable ABI, and setuptools would refuse to make such a wheel.
free_threaded = sysconfig.get_config_var("Py_GIL_DISABLED")
setup(
    ext_modules=[extension],
    cmdclass={"build_ext": BuildAfresh},
    options={} if free_threaded else {"bdist_wheel": {"py_limited_api": "cp311"}},
)
