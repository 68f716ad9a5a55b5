"""Builds and runs the C tests under sanitizers. scripts/cross_check.sh covers other platforms."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from support import REPOSITORY, sim
from support.process import environment

pytestmark = pytest.mark.linux
HERE = Path(__file__).parent
CSRC = REPOSITORY / "csrc"


def compile_with(sanitizers, folder, *arguments):
    flags = f"-std=c11 -O1 -g -pthread -Wall -Wextra -Werror -fsanitize={sanitizers}".split()
    command = [*shlex.split(os.environ.get("CC", "cc")), *flags, "-fno-sanitize-recover=all"]
    subprocess.run([*command, f"-I{CSRC}", *arguments], cwd=folder, check=True)


def sources(*folders):
    return [
        p for f in ("base", "os", "os/posix", "os/linux", *folders) for p in CSRC.glob(f"{f}/*.c")
    ]


def run(*command, env=None):
    # With newer kernels' address randomization, older sanitizers cannot map their shadow memory.
    no_randomization = ["setarch", "-R"]
    if subprocess.run([*no_randomization, "true"], capture_output=True, check=False).returncode:
        no_randomization = []
    env = environment({**(env or {}), "LD_PRELOAD": None, "ASAN_OPTIONS": None})
    done = subprocess.run(
        [*no_randomization, *command],
        cwd=REPOSITORY,
        env=env,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0 and "checks hold" in done.stdout, done.stdout + done.stderr


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder = tmp_path_factory.mktemp("objects")
    parts = sources("decode", "detect", "probe", "io")
    compile_with("address,undefined", folder, "-r", "-nostdlib", *parts, "-o", "core.o")
    return folder / "core.o"


@pytest.mark.parametrize("source", sorted(HERE.glob("test_*.c")), ids=lambda path: path.stem)
def test_program(objects, tmp_path, source):
    compile_with("address,undefined", tmp_path, source, objects, "-ldl", "-lm", "-o", "test")
    run(tmp_path / "test")


def test_the_parsers_survive_every_saved_fuzzer_input(objects, tmp_path):
    fuzz = HERE.parent / "fuzz"
    parts = [f"-I{HERE.parent}", *fuzz.glob("*.c"), objects, "-ldl", "-lm"]
    compile_with("address,undefined", tmp_path, *parts, "-o", "test")
    for folder in (fuzz / "inputs").iterdir():
        run(tmp_path / "test", *folder.iterdir(), env={"PARSER": folder.name})


def test_the_cache_under_thread_sanitizer(tmp_path):
    env = sim.environment([sim.H100], runtime=True)
    compile_with(
        "thread", tmp_path, HERE / "stress_cache.c", *sources("io", "cuda"), "-ldl", "-o", "test"
    )
    for seed in ("1", "2"):
        run(tmp_path / "test", env["HWCFG_CUDART"], seed, tmp_path / "weights", env=env)
