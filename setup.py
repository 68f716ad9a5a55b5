"""Builds the two extension modules; everything else is in pyproject.toml."""

import copy
import sys
import sysconfig
from pathlib import Path

import numpy
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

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
# The kernels in csrc/probe/multiply_NAME.c that an older compiler or assembler may not know.
OPTIONAL_KERNELS = ("amx", "avx512_bf16", "avx512_vnni", "avx_vnni")


class BuildInSeparateFolders(build_ext):  # type: ignore[misc]
    """Gives each module its own folder of object files.

    The modules share source files, so a parallel build would otherwise write one object twice.
    """

    def build_extension(self, ext: Extension) -> None:
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, ext.name))
        try:
            build_ext.build_extension(builder, ext)
        except CompileError:
            unsupported = [name for name in OPTIONAL_KERNELS if builder.rejects_kernel(ext, name)]
            if not unsupported:
                raise
            self.warn(f"building without the probe's kernels for {', '.join(unsupported)}")
            ext.define_macros += [(f"HW_WITHOUT_{name.upper()}", "1") for name in unsupported]
            build_ext.build_extension(builder, ext)

    def rejects_kernel(self, ext: Extension, name: str) -> bool:
        """Returns whether the module has this optional kernel and the compiler fails on it."""
        source = f"csrc/probe/multiply_{name}.c"
        try:
            self.compiler.compile(
                [source] if source in ext.sources else [],
                output_dir=self.build_temp,
                include_dirs=ext.include_dirs,
                extra_postargs=ext.extra_compile_args,
            )
        except CompileError:
            return True
        return False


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
