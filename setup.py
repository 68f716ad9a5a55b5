"""Builds the two extension modules; everything else is in pyproject.toml."""

import copy
import sys
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WINDOWS = sys.platform == "win32"
OS_FOLDERS = {
    "linux": ["os/posix", "os/linux"],
    "darwin": ["os/posix", "os/macos"],
    "win32": ["os/windows"],
}
if sys.platform not in OS_FOLDERS:
    sys.exit(f"hwcfg runs on Linux, macOS and Windows, not on {sys.platform}")

# Free-threaded Pythons have no stable ABI.
ABI3 = not sysconfig.get_config_var("Py_GIL_DISABLED")
MSVC_FLAGS = ["/std:c11", "/W3", "/D_CRT_SECURE_NO_WARNINGS"]
GNU_FLAGS = ["-std=c11", "-Wall", "-Wextra", "-fvisibility=hidden", "-pthread"]
# Otherwise, a call to a function that older headers lack would compile and fail only at import.
GNU_FLAGS += ["-Werror=implicit-function-declaration"]


class BuildInSeparateFolders(build_ext):  # type: ignore[misc]
    """Gives each module its own folder of object files.

    The modules share source files, so a parallel build would otherwise write one object twice.
    """

    def build_extension(self, ext: Extension) -> None:
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(builder, ext)


def extension(name: str, folders: list[str], include_dirs: list[str]) -> Extension:
    folders = ["base", "os", *OS_FOLDERS[sys.platform], *folders]
    return Extension(
        f"hwcfg.{name}",
        sources=sorted(p.as_posix() for f in folders for p in Path("csrc", f).glob("*.c")),
        depends=sorted(p.as_posix() for p in Path("csrc").rglob("*.h")),
        include_dirs=["csrc", *include_dirs],
        define_macros=[("Py_LIMITED_API", "0x030A0000")] if ABI3 else [],
        py_limited_api=ABI3,
        extra_compile_args=MSVC_FLAGS if WINDOWS else GNU_FLAGS,
        extra_link_args=[] if WINDOWS else ["-pthread"],
        libraries={"linux": ["dl", "m"], "win32": ["advapi32"]}.get(sys.platform, []),
    )


setup(
    ext_modules=[
        extension("_core", ["decode", "detect", "probe", "watch", "py"], []),
        extension("_tensor", ["io", "cuda", "py/tensor"], [numpy.get_include()]),
    ],
    cmdclass={"build_ext": BuildInSeparateFolders},
    options={
        # MSVC's compiler object initializes itself on first use, which is not thread-safe.
        "build_ext": {} if WINDOWS else {"parallel": 2},
        "bdist_wheel": {"py_limited_api": "cp310"} if ABI3 else {},
    },
)
