"""Builds the native kernels. They are optional: without a C compiler, qconvert installs and runs without them."""

import os
import sysconfig
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# The compiler must not fuse or reorder float operations, since that would change how they round.
GCC_FLAGS = ["-std=c11", "-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fvisibility=hidden", "-Wall", "-Wextra"]
MSVC_FLAGS = ["/std:c11", "/experimental:c11atomics", "/O2", "/fp:precise"]
EXTRA_FLAGS = os.environ.get("QCONVERT_CFLAGS", "").split()  # unlike CFLAGS, these override the above
# Free-threaded Python has no limited API, so a build for it serves only that release.
IS_LIMITED = not sysconfig.get_config_var("Py_GIL_DISABLED")


class BuildKernels(build_ext):
    def build_extension(self, extension):
        is_msvc = self.compiler.compiler_type == "msvc"
        extension.extra_compile_args = [*(MSVC_FLAGS if is_msvc else GCC_FLAGS), *EXTRA_FLAGS]
        extension.extra_link_args = EXTRA_FLAGS
        extension.libraries = [] if is_msvc else ["m"]
        super().build_extension(extension)


setup(
    ext_modules=[
        Extension(
            "qconvert.backends.native.programs._kernels",
            sources=sorted(glob("qconvert/backends/native/programs/csrc/*.c")),
            depends=sorted(glob("qconvert/backends/native/programs/csrc/*.h")),
            define_macros=[("Py_LIMITED_API", "0x030B0000")] if IS_LIMITED else [],
            py_limited_api=IS_LIMITED,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if IS_LIMITED else {},
)
