"""Every shell recipe in the manual runs word for word, and prints what it promises."""

import json
import os
import re
import shlex
import subprocess
import sysconfig

import pytest

from hwcfg._cli import main
from support import DATA, sim
from support.manual import BLOCKS
from support.models import CONFIGS
from support.process import environment

# Each command must exit with 0. The value is text that must appear in its output, or in the file
# that it writes.
OUTCOMES = {
    "hwcfg": "This process may use",
    "hwcfg --json --fast": '"bandwidth_ladder"',
    "hwcfg capture machine.json": "machine.json",
    "hwcfg report --sysroot machine.json": "H100",
    "hwcfg report --sysroot <(ssh node cat machine.json)": "H100",
    "ssh node cpuid -r | hwcfg report --cpuid-dump -": "AMD",
    "hwcfg specs > specs.yaml": "deviceinfo: NVIDIA H100",
    "hwcfg specs --gpu 1 --pretty": "device: NVIDIA H100",
    "hwcfg check --expect-gpus 8": "Passed",
    "mkdir nodes": "",
    """srun --ntasks-per-node 1 sh -c 'hwcfg report --json > "nodes/$(hostname).json"'""": "",
    "hwcfg compare nodes": "Compared 2 reports: no differences",
    "hwcfg run -- torchrun --nproc-per-node 8 train.py": "No problem was found",
    "hwcfg run --out job.hwrun -- python train.py": "hwcfg explain",
    "hwcfg explain job.hwrun": "exited with status 0",
    "hwcfg explain job.hwrun --plot run.png": "Peak memory",
    "hwcfg explain job.hwrun --json": '"ok": true',
    "srun --ntasks-per-node 1 hwcfg run --out records/ -- torchrun --nproc-per-node 8 train.py": (
        "hwcfg explain"
    ),
    "hwcfg explain records": "exited with status 0",
    "hwcfg run --pid 4242": "Peak memory",
    "hwcfg plan HuggingFaceTB/SmolLM2-135M-Instruct": "134,515,008 parameters",
    "hwcfg plan 8B --gpu 8xH100 --seq-len 8K --global-batch-tokens 4M": "4,194,304",
    "hwcfg plan path/to/model --lora-rank 16 --quantization nf4 --compare-gpus": "H100 79 1 0",
    "hwcfg plan HuggingFaceTB/SmolLM2-135M-Instruct --inference --context 2K": "0 to 29 on cuda:0",
    "hwcfg plan path/to/model --inference --engine vllm --gpu 2xH100 --context 8K "
    "--concurrency 16": "--tensor-parallel-size=2",
    "hwcfg plan 70B --gpu 64xH100 --ram-gib 1024": "Fits:",
    "hwcfg plan 8B --gpu T4 --lora-rank 16 --quantization nf4 --loss chunked": "Fits:",
    "hwcfg plan 8B --gpu H100 --trainer dpo --lora-rank 16": "give hf_args() to DPOConfig",
    "hwcfg plan 8B --compare-gpus": "B200 178 1 0",
    "hwcfg plan 8B --gpu 8xH100 --seq-len 8K --tokens 2B": "tokens take 3,815 steps",
    "hwcfg plan 8B --tokens 2B --compare-gpus": "run time GPU-hours",
    "hwcfg plan openai/whisper-small --gpu T4": "241,734,912 parameters",
    "hwcfg plan google/vit-base-patch16-224 --gpu L4 --global-batch 256": "86,567,656 parameters",
}
TRACED = ("whisper", "vit-base")
# The project's scripts and their setup commands are skipped, because they are checks themselves.
DEVELOPMENT = re.compile(r"(python )?scripts/|pip install|sudo apt-get")
# These commands need nodes with eight real GPUs. tests/preflight and scripts/network_check.py run
# the same command on ranks without GPUs.
NEEDS_A_CLUSTER = re.compile(r"--expect-gpus 8 --bench")


def commands(block):
    return [re.sub(r"\s+#.*", "", line) for line in block.code.replace("\\\n", "").splitlines()]


SHELL = [block for block in BLOCKS if block.language == "sh"]
RUN_HERE = {
    str(block): lines for block in SHELL if (lines := [c for c in commands(block) if c in OUTCOMES])
}


def test_every_command_in_the_manual_has_an_expected_output():
    written = {c for block in SHELL for c in commands(block) if not DEVELOPMENT.match(c)}
    assert {c for c in written if not NEEDS_A_CLUSTER.search(c)} == OUTCOMES.keys()


@pytest.fixture
def shell(tmp_path):
    """Returns a function that runs a command on a node with eight simulated H100s.

    `ssh` and `srun` are shell functions that run their command locally. `torchrun` starts a single
    rank, and the process 4242 is one that ends after two seconds.
    """
    env = sim.environment([sim.H100] * 8) | sim.torch_build(tmp_path)
    env["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    dump = shlex.quote(str(DATA.parent / "fuzz" / "inputs" / "cpuid" / "amd"))
    fake_commands = f'set -o pipefail; ssh() {{ "${{@:2}}"; }}; cpuid() {{ cat {dump}; }}; '
    fake_commands += 'srun() { "${@:3}" && if [ -d nodes ]; then cp nodes/* nodes/2.json; fi; }; '
    (tmp_path / "train.py").write_text("import time; time.sleep(0.3)")
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/torchrun").write_text('#!/bin/sh\nRANK=0 python "$3"\n')
    (tmp_path / "bin/torchrun").chmod(0o755)
    env["PATH"] = os.pathsep.join([str(tmp_path / "bin"), env["PATH"]])

    def run(command):
        if "4242" in command:
            command = f"sleep 2 & exec {command.replace('4242', '$!')}"
        options = {"env": environment(env), "capture_output": True, "text": True, "timeout": 120}
        done = subprocess.run(["bash", "-c", fake_commands + command], **options)
        written = "".join(path.read_text() for path in tmp_path.glob("*.yaml"))
        return done.returncode, done.stdout + done.stderr + written

    return run


@pytest.mark.linux
@pytest.mark.parametrize("block", RUN_HERE)
def test_commands(block, shell, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "path/to/model").mkdir(parents=True)
    (tmp_path / "path/to/model/config.json").write_text(json.dumps(CONFIGS["llama-8b"]))
    for command in RUN_HERE[block]:
        # Traced models are planned in this process, so that torch is imported only once.
        if any(word in command for word in TRACED):
            pytest.importorskip("torch")
            pytest.importorskip("transformers")
            status, output = main(shlex.split(command)[1:]), capsys.readouterr().out
        else:
            status, output = shell(command)
        assert status == 0 and OUTCOMES[command] in " ".join(output.split()), (command, output)
