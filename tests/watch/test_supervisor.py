"""A job gets and gives under the supervisor what it does alone, whatever the watcher does."""

import ast
import contextlib
import os
import resource
import signal
import subprocess
from pathlib import Path

import pytest

from support.process import environment
from support.supervised import (
    READ_EVENTS,
    TIMEOUT,
    children_of,
    outcome,
    proc_file,
    python,
    read_line,
    running,
    state_of,
    supervised,
    wait_until,
    watcher_of,
)

pytestmark = pytest.mark.linux
PRINT_EVENTS = READ_EVENTS + "print((job, seen), file=sys.stderr)"
WAITS_FOR_INPUT = ["sh", "-c", "echo $$; read line; exit 7"]


def assert_same_outcome(command, before=(), **options):
    alone = outcome([*before, *command], **options)
    assert outcome([*before, *supervised(command)], **options) == alone
    return alone


@pytest.mark.parametrize("status", [0, 1, 127, 137, 255])
def test_the_status_and_the_streams_are_the_jobs(status):
    job = ["sh", "-c", f"cat; echo error >&2; exit {status}"]
    found = assert_same_outcome(job, stdin=None, input=b"\xff\0")
    assert found == (status, b"\xff\0", b"error\n")


@pytest.mark.parametrize("name", ["KILL", "TERM", "INT", "SEGV", "PIPE", "XFSZ", "RTMIN"])
def test_the_supervisor_dies_of_the_signal_that_ended_the_job(name, tmp_path):
    number = getattr(signal, f"SIG{name}")
    job = python(f"""
        import os, signal
        if {number} != signal.SIGKILL:
            signal.signal({number}, signal.SIG_DFL)
        os.kill(os.getpid(), {number})
    """)
    assert outcome(supervised(job), cwd=tmp_path) == (-number, b"", b"")


def test_the_supervisor_and_the_watcher_dump_no_core(tmp_path):
    hard = resource.getrlimit(resource.RLIMIT_CORE)[1]
    if hard == 0 or Path("/proc/sys/kernel/core_pattern").read_text()[0] in "|/@":
        pytest.skip("cores are not written to the working folder")
    command = supervised(
        ["sh", "-c", "ulimit -c 0; kill -SEGV $$"],
        watcher="os.abort()",
        setup=f"import resource; resource.setrlimit(resource.RLIMIT_CORE, ({hard}, {hard}))",
    )
    assert outcome(command, cwd=tmp_path)[0] == -signal.SIGSEGV
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "setup",
    [
        "",
        "for name in 'HUP', 'INT', 'QUIT', 'CHLD': signal(globals()['SIG' + name], SIG_IGN)",
        "pthread_sigmask(SIG_BLOCK, [SIGUSR1, SIGCHLD, SIGTERM])",
    ],
)
def test_the_job_inherits_the_blocked_and_the_ignored_signals(setup):
    launcher = python(
        "import os, sys; from signal import *\n"
        f"signal(SIGPIPE, SIG_DFL); signal(SIGXFSZ, SIG_DFL)\n{setup}\n"
        "os.execvp(sys.argv[1], sys.argv[1:])"
    )
    job = ["grep", "-E", "^Sig(Blk|Ign)", "/proc/self/status"]
    assert assert_same_outcome(job, before=launcher)[1].count(b"Sig") == 2


def test_the_job_gets_the_original_environment_arguments_and_limits():
    # In the C locale, Python sets LC_CTYPE as it starts.
    env = environment({"LANG": "C", "LC_ALL": None, "LC_CTYPE": None, "ODD": "\udcff=\n", "NO": ""})
    files = [f"/proc/self/{name}" for name in ("environ", "cmdline", "limits")]
    output = assert_same_outcome(["cat", *files, "", "\udcfe é"], env=env)[1]
    assert b"\0\0\xfe \xc3\xa9\0" in output and b"LC_CTYPE" not in output


@pytest.mark.parametrize("redirections", ["", "5</dev/null", "<&-", "<&- >&- 2>&-"])
def test_the_job_has_the_inherited_descriptors_and_no_others(redirections, tmp_path):
    def descriptors(wrap):
        job = python("""
            import os
            listed = [n for n in range(99) if os.path.exists(f"/proc/self/fd/{n}")]
            open("listed", "w").write(str(listed))
        """)
        shell = ["sh", "-c", f'exec "$@" {redirections}', "sh"]
        assert outcome([*shell, *wrap(job)], cwd=tmp_path) == (0, b"", b"")
        return (tmp_path / "listed").read_text()

    assert descriptors(supervised) == descriptors(list)


def test_a_pipe_that_the_job_closes_is_closed():
    reader, writer = os.pipe()
    job = python(
        f"import os, time\nfor n in 0, 1, {writer}: os.close(n)\ntime.sleep({2 * TIMEOUT})"
    )
    with running(supervised(job), pass_fds=[writer]) as process, open(reader, "rb") as extra:
        os.close(writer)
        assert (read_line(process.stdout), read_line(extra)) == ("", "")
        with pytest.raises(BrokenPipeError):
            process.stdin.write(b"x")
        assert process.poll() is None


def test_only_the_job_shows_its_command_and_only_the_supervisor_shows_hwcfg():
    with running(supervised(WAITS_FOR_INPUT)) as process:
        job, watcher = int(read_line(process.stdout)), watcher_of(process.pid)
        assert sorted(children_of(process.pid)) == sorted([job, watcher])
        assert proc_file(process.pid, "cmdline") == b"hwcfg run\0"
        names = [proc_file(pid, "comm") for pid in (process.pid, watcher)]
        assert names == [b"hwcfg run\n", b"job-watcher\n"]
        assert os.getpgid(job) == process.pid


def test_the_watcher_hears_of_orphans_signals_and_the_jobs_end():
    script = 'trap "" TERM; ( (read line <&3; exit 5) & echo $! ) 3<&0; exec sleep 120'
    with running(supervised(["sh", "-c", script], PRINT_EVENTS)) as process:
        orphan = int(read_line(process.stdout))
        wait_until(lambda: orphan in children_of(process.pid))
        process.stdin.close()
        wait_until(lambda: orphan not in children_of(process.pid))
        process.terminate()
        process.send_signal(signal.SIGRTMIN)
        job, events = ast.literal_eval(read_line(process.stderr))
        assert events == [(orphan, 5 << 8), (0, signal.SIGTERM), (job, signal.SIGRTMIN)]


def test_an_orphan_is_neither_waited_for_nor_ended():
    with running(supervised(["sh", "-c", "sleep 120 & echo $!"])) as process:
        orphan = int(read_line(process.stdout))
        assert process.wait(TIMEOUT) == 0 and state_of(orphan) != "Z"


def test_the_summary_comes_before_the_exit_and_no_watcher_is_left():
    watcher = READ_EVENTS + "import time; time.sleep(0.2); print('summary', file=sys.stderr)"
    with running(supervised(WAITS_FOR_INPUT, watcher)) as process:
        watcher_pid = watcher_of(process.pid)
        process.stdin.close()
        assert process.wait(TIMEOUT) == 7
        os.set_blocking(process.stderr.fileno(), False)
        assert process.stderr.read() == b"summary\n"
        wait_until(lambda: state_of(watcher_pid) == "Z")


@pytest.mark.parametrize(
    ("watcher", "words"),
    [
        ("raise OSError('no\\nroom')", "does not affect the job: OSError: no\\nroom"),
        ("sys.exit(3)", "SystemExit: 3"),
        ("os._exit(3)", "the watcher exited with 3"),
        ("os.kill(os.getpid(), 9)", "the watcher died of SIGKILL"),
        ("import ctypes; ctypes.string_at(0)", "the watcher "),
    ],
)
def test_a_watcher_that_fails_costs_one_line(watcher, words):
    # A sanitizer would otherwise report the crash at length.
    env = environment({"ASAN_OPTIONS": f"{os.environ.get('ASAN_OPTIONS', '')}:handle_segv=0"})
    with running(supervised(WAITS_FOR_INPUT, watcher), env=env) as process:
        assert words in read_line(process.stderr)
        process.stdin.close()
        assert process.wait(TIMEOUT) == 7 and process.stderr.read() == b""


def test_a_watcher_that_hangs_is_ended():
    with running(supervised(["sh", "-c", "exit 7"], "import time; time.sleep(120)")) as process:
        assert process.wait(TIMEOUT) == 7
        assert process.stderr.read() == b"hwcfg: the watcher did not finish its summary in time\n"


def test_a_signal_after_the_jobs_end_leaves_its_status_alone():
    watcher = READ_EVENTS + "print('ended', file=sys.stderr); import time; time.sleep(120)"
    with running(supervised(["sh", "-c", "exit 7"], watcher)) as process:
        assert read_line(process.stderr) == "ended"
        process.terminate()
        assert process.wait(TIMEOUT) == 7


def test_a_stopped_watcher_still_gives_its_summary():
    with running(supervised(WAITS_FOR_INPUT, PRINT_EVENTS)) as process:
        job, watcher = int(read_line(process.stdout)), watcher_of(process.pid)
        os.kill(watcher, signal.SIGSTOP)
        process.stdin.close()
        assert process.wait(TIMEOUT) == 7
        assert ast.literal_eval(read_line(process.stderr)) == (job, [(job, 7 << 8)])


@pytest.mark.parametrize("watcher", ["os._exit(1)", "raise ValueError"])
@pytest.mark.parametrize("pipe", ["full", "broken"])
def test_a_standard_error_that_takes_nothing_holds_nothing_up(watcher, pipe):
    reader, writer = os.pipe()
    with open(reader, "rb") as readers_end, open(writer, "wb") as stderr:
        os.set_blocking(writer, False)
        with contextlib.suppress(BlockingIOError):
            while os.write(writer, bytes(4096)):
                pass
        os.set_blocking(writer, True)
        if pipe == "broken":
            readers_end.close()
        assert (
            subprocess.call(supervised(["sleep", "0.1"], watcher), stderr=stderr, timeout=60) == 0
        )


def test_the_job_runs_if_the_watcher_cannot_be_forked():
    setup = "def refuse(): raise BlockingIOError(11, 'No more')\nos.fork = refuse"
    status, output, error = outcome(supervised(["sh", "-c", "echo ran; exit 7"], setup=setup))
    assert (status, output) == (7, b"ran\n") and b"cannot start the watcher (No more)" in error


def test_the_job_takes_the_supervisors_place_if_it_cannot_be_forked():
    # The limit on processes does not bind root.
    setup = """
        import resource, hwcfg._base.printable, hwcfg._watch.supervisor, hwcfg._watch.unwatched
        import select
        if os.getuid() == 0:
            os.setuid(65534)
        resource.setrlimit(resource.RLIMIT_NPROC, (1, 1))
    """
    job = ["/bin/grep", "-E", "^(Pid|SigBlk)", "/proc/self/status"]
    with running(supervised(job, setup=setup)) as process:
        output, error = process.communicate(timeout=TIMEOUT)
    assert output.split() == [b"Pid:", b"%d" % process.pid, b"SigBlk:", b"0" * 16], error
    assert b"cannot start a process" in error


def test_the_job_and_the_watcher_outlive_a_killed_supervisor():
    watcher = "os.read(events, 8); print('still watching', file=sys.stderr)"
    with running(supervised(["sh", "-c", "read line; echo $line"], watcher)) as process:
        watcher_pid = watcher_of(process.pid)
        process.kill()
        assert read_line(process.stderr) == "still watching"
        process.stdin.write(b"still running\n")
        assert read_line(process.stdout) == "still running"
        wait_until(lambda: state_of(watcher_pid) == "Z")


def test_a_job_that_is_to_die_with_its_launcher_does():
    setup = "import ctypes; ctypes.CDLL(None).prctl(1, 9, 0, 0, 0)  # PR_SET_PDEATHSIG, SIGKILL"
    launcher = ["sh", "-c", '"$@"; exit', "sh"]
    with running([*launcher, *supervised(WAITS_FOR_INPUT, setup=setup)]) as process:
        job = int(read_line(process.stdout))
        process.kill()
        wait_until(lambda: state_of(job) == "Z")
