"""Builds the C++. It needs no torch, and if the compiler fails the install goes on."""

import copy
import os
import platform
import runpy
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Importing the package would import torch.
recipe = runpy.run_path("batchrules/native/recipe.py")

is_x86 = platform.machine() == "x86_64" and "universal" not in sysconfig.get_platform()
# These come last, and so win over the recipe's.
extra_flags = os.environ.get("BATCHRULES_NATIVE_FLAGS", "").split()


class BuildSideBySide(build_ext):
    """The libraries have the same sources, so each needs its own place for object files."""

    def build_extension(self, ext: Extension) -> None:
        command = copy.copy(self)
        command.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(command, ext)


def extension(name: str, directory: Path, flags: list[str]) -> Extension:
    here = Path.cwd().resolve()
    sources = [path.relative_to(here).as_posix() for path in recipe["sources"](directory)]
    return Extension(
        f"batchrules.native.cpp.{name}",
        sources=[source for source in sources if source.endswith(".cpp")],
        depends=sources,
        define_macros=[("SOURCE_DIGEST", f"{recipe['source_digest'](directory)}ULL")],
        extra_compile_args=[*recipe["FLAGS"], *flags, *extra_flags],
        extra_link_args=extra_flags,
        optional=True,
        py_limited_api=True,
    )


kernels = [
    extension(name, recipe["DIRECTORY"], flags)
    for name, flags in recipe["INSTRUCTION_SETS"].items()
    if is_x86 or not flags
]
plumbing = [extension("plumbing", recipe["PLUMBING"], [])] if sys.platform == "linux" else []

setup(
    ext_modules=[*kernels, *plumbing],
    cmdclass={"build_ext": BuildSideBySide},
    options={"build_ext": {"parallel": 3}, "bdist_wheel": {"py_limited_api": "cp310"}},
)
