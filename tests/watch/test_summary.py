"""The lines at a job's end give its totals, and never make a failed run look fine."""

import shutil
import subprocess

import pytest

from hwcfg._watch import explanation
from hwcfg._watch.finding import Finding
from hwcfg._watch.record import End, Gpu, Remark
from hwcfg._watch.summary import finding_line, summary_lines
from support.records import GIB, record_of, sample, sound_run

ERROR = Finding("oom-killed", "error", "It was killed.", "Use less.", 5.0, stacks=("rank 0: f",))
WARNING = Finding("gpu-idle", "warning", "It idles.", "Feed it.", 1.0)


@pytest.fixture
def summarize(monkeypatch):
    def summarize(record, *findings, path=None):
        monkeypatch.setattr(explanation, "findings_of", lambda record: findings)
        lines = summary_lines(explanation.explain([record]), path)
        assert all(line.startswith("hwcfg: ") and line.isprintable() for line in lines)
        return [line.removeprefix("hwcfg: ") for line in lines]

    return summarize


def test_a_sound_run_gets_its_totals(summarize):
    record = sound_run(90, gpus=1, limit=4 * GIB)
    for index in (1, 2, 3):
        record.add(Gpu(index, "A100", None, None))
    assert summarize(record) == [
        "The job exited with status 0 after 90 s. No problem was found.",
        "Peak memory: 1 GiB of the cgroup's limit of 4 GiB (25%).",
        "CPU use: 1.00 of 64 CPUs on average (2%).",
        "GPU 0 (NVIDIA H100 80GB HBM3): peak memory 60 GiB of 80 GiB, use 90%, energy 10.0 Wh.",
        "The job was not seen to use GPUs 1-3.",
    ]


def test_without_a_cgroups_limit_the_jobs_peak_is_told_from_the_hosts(summarize):
    words = "Peak memory: 1 GiB for the job, and 9 GiB of 512 GiB (2%) for the whole host."
    assert words in summarize(sound_run(3))


def test_what_is_unknown_is_said_to_be(summarize):
    assert summarize(record_of(Gpu(0, None, None, None, 0.0), End(0.01, 0))) == [
        "The job exited with status 0 after 0.0 s. Too little was recorded to check anything.",
        "Peak memory: unknown.",
        "CPU use: unknown.",
        "GPU 0: peak memory unknown, use unknown, energy unknown.",
    ]
    assert summarize(record_of(sample(2, job_bytes=GIB, cpu_ms=3000), End(2.0, None))) == [
        "The job ended after 2.0 s. Its exit status is unknown, so it may have failed.",
        "Peak memory: 1 GiB for the job; the limit is unknown.",
        "CPU use: 1.50 CPUs on average; the job's share is unknown.",
    ]


@pytest.mark.parametrize("ending", [{"status": 256}, {"status": 15}, {"ended": False}])
@pytest.mark.parametrize("findings", [(), (WARNING,), (WARNING, ERROR)])
def test_a_failure_without_an_error_is_said_to_be_unexplained(ending, findings, summarize):
    text = " ".join(summarize(sound_run(9, **ending), *findings))
    assert ("Nothing in the record explains" in text) == (ERROR not in findings)
    assert "No problem" not in text


def test_findings_come_with_their_stacks_and_remedies(summarize):
    record = sound_run(9, status=9)
    record.add(Remark(0.0, "No GPU was read."))
    assert summarize(record, WARNING, ERROR)[1:7] == [
        "error: It was killed. [oom-killed]",
        "  rank 0: f",
        "  Use less.",
        "warning: It idles. [gpu-idle]",
        "  Feed it.",
        "note: No GPU was read. [not-watched]",
    ]


def test_names_stay_text(summarize):
    name, record = "\x1b[2J\n", sound_run(3, gpus=1)
    record.add(record.gpus[0]._replace(name=name))
    finding = ERROR._replace(message=name, remedy=name, stacks=(name,))
    assert finding_line(finding) == "hwcfg: error: \\x1b[2J\\n [oom-killed]"
    assert " ".join(summarize(record, finding)).count("\\x1b[2J\\n") == 4


@pytest.mark.linux
@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("path", ["/a/b.hwrun", "/it's $HOME/*", "/a\n\x1b\\'b", "/\udcff"])
def test_the_command_for_the_record_can_be_pasted(path, summarize):
    quoted = summarize(sound_run(3), path=path)[-1].partition("hwcfg explain ")[2]
    printed = subprocess.check_output(["bash", "-c", f"printf %s {quoted}"])
    assert printed.decode(errors="surrogateescape") == path
