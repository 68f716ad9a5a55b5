"""Ctrl-C, Ctrl-Z, fg, bg and a hangup work in a real interactive bash as they do without hwcfg."""

import contextlib
import os
import re
import select
import shlex
import shutil
import signal
import subprocess
import time

import pytest

from support.process import environment
from support.supervised import (
    SIGNAL_PRINTER,
    TIMEOUT,
    kill_session,
    python,
    read_line,
    running,
    stat_of,
    state_of,
    supervised,
    wait_until,
    watcher_of,
)

pytestmark = [pytest.mark.linux, pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")]
CTRL_C, CTRL_Z, CTRL_BACKSLASH = "\x03", "\x1a", "\x1c"
ECHOES_A_LINE = """
print(f"pid={os.getpid()};", flush=True)
print(f"got={input()};", flush=True)
raise SystemExit(7)
"""
TAKES_THE_TERMINAL = """
import fcntl, os, sys, termios, signal
fcntl.ioctl(0, termios.TIOCSCTTY, 0)
for name in "INT", "QUIT", "HUP", "TSTP", "TTIN", "TTOU":
    signal.signal(getattr(signal, f"SIG{name}"), signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])
"""


class Terminal:
    def __init__(self, master, leader):
        self.master, self.leader, self.unread = master, leader, ""

    def type(self, text):
        self.master.write(text.encode())

    def expect(self, pattern):
        while not (found := re.search(pattern, self.unread)):
            assert select.select([self.master], [], [], TIMEOUT)[0], (pattern, self.unread)
            self.unread += self.master.read(4096).decode()
        self.unread = self.unread[found.end() :]
        return found[found.re.groups]

    def status(self):
        self.expect("prompt>")
        self.type('echo "status=$?;"\n')
        status = int(self.expect(r"status=(\d+);"))
        self.expect("prompt>")
        return status

    def ending_of(self, leader):
        """Returns the shell's word for how the process that it started has ended."""
        wait_until(lambda: state_of(leader) == "Z")
        self.type("/bin/true; jobs\n")
        return self.expect("Terminated|Killed|Exit|Done")

    def bring_to_foreground(self, job):
        self.type("fg\n")
        wait_until(lambda: state_of(job) != "T" and self.foreground() == os.getpgid(job))

    def foreground(self):
        return int(stat_of(self.leader.pid)[5])


@contextlib.contextmanager
def on_terminal(command, **options):
    master, slave = os.openpty()
    streams = {"stdin": slave, "stdout": slave, "stderr": slave, **options}
    start = [*python(TAKES_THE_TERMINAL), *command]
    with (
        open(master, "r+b", buffering=0) as master_file,
        subprocess.Popen(start, bufsize=0, start_new_session=True, **streams) as leader,
    ):
        os.close(slave)
        try:
            yield Terminal(master_file, leader)
        finally:
            kill_session(leader.pid)


@pytest.fixture
def bash(tmp_path):
    env = environment({"PS1": "prompt>", "LC_ALL": "C", "HISTFILE": "", "PROMPT_COMMAND": None})
    with on_terminal(["bash", "--norc", "--noediting", "-i"], env=env, cwd=tmp_path) as terminal:
        terminal.expect("prompt>")
        yield terminal


@pytest.fixture(params=[list, supervised], ids=["alone", "supervised"])
def wrap(request):
    """Each test also runs without hwcfg, which shows that it expects the right thing."""
    return request.param


@pytest.fixture
def start(bash, tmp_path):
    """Returns a function that types a command, and returns the pid that its job prints."""

    def type_command(wrap, first="", before=(), after=""):
        command = wrap([*before, *python(f"import os, signal\n{first}{ECHOES_A_LINE}")])
        (tmp_path / "job").write_text(f"exec {shlex.join(command)}")
        bash.type(f"sh job {after}\n")
        return int(bash.expect(r"pid=(\d+);"))

    return type_command


def finish(bash):
    bash.type("hello\n")
    assert bash.expect(r"got=(\w+);") == "hello" and bash.status() == 7


@pytest.mark.parametrize(("key", "status"), [(CTRL_C, 130), (CTRL_BACKSLASH, 131)])
def test_a_key_ends_the_job(bash, start, wrap, key, status):
    start(wrap, first="signal.signal(signal.SIGINT, signal.SIG_DFL)")
    bash.type(key)
    assert bash.status() == status


def test_ctrl_c_reaches_a_job_under_timeout(bash, start, wrap):
    start(wrap, before=["timeout", "120"], first="signal.signal(signal.SIGINT, signal.SIG_DFL)")
    bash.type(CTRL_C)
    assert bash.status() == 130


def test_a_job_that_made_its_own_group_can_read_the_terminal(bash, start, wrap):
    start(wrap, first="os.setpgid(0, 0)")
    finish(bash)


def test_a_job_under_timeout_can_read_the_terminal_also_after_ctrl_z(bash, start, wrap):
    if tuple(map(int, re.findall(r"\d+", os.uname().release)[:2])) < (5, 17):
        pytest.skip("this kernel does not show which signal stopped a process")
    job = start(wrap, before=["timeout", "120"])
    group = os.getpgid(job)
    wait_until(lambda: bash.foreground() == group and state_of(job) == "S")
    bash.type(CTRL_Z)
    assert bash.status() == 128 + signal.SIGTSTP
    bash.bring_to_foreground(job)
    finish(bash)


def test_ctrl_z_bg_and_fg(bash, start, wrap):
    job = start(wrap)
    for _ in range(2):
        bash.type(CTRL_Z)
        assert bash.status() == 128 + signal.SIGTSTP and state_of(job) == "T"
        bash.bring_to_foreground(job)
    bash.type(CTRL_Z)
    bash.expect("prompt>")
    # In the background, the job's read stops it again.
    bash.type("bg; wait %1\n")
    assert bash.status() == 128 + signal.SIGTTIN
    bash.bring_to_foreground(job)
    finish(bash)


def test_a_job_that_ignores_ctrl_z_keeps_the_terminal(bash, start, wrap):
    start(wrap, first="signal.signal(signal.SIGTSTP, signal.SIG_IGN)")
    bash.type(CTRL_Z)
    finish(bash)


def test_a_job_may_answer_ctrl_z_with_sigstop(bash, start, wrap):
    handler = "lambda *_: os.kill(os.getpid(), signal.SIGSTOP)"
    job = start(wrap, first=f"signal.signal(signal.SIGTSTP, {handler})")
    wait_until(lambda: state_of(job) == "S")
    bash.type(CTRL_Z)
    assert bash.status() == 128 + signal.SIGSTOP
    bash.bring_to_foreground(job)
    finish(bash)


def test_the_shell_can_kill_a_stopped_job(bash, start, wrap):
    job = start(wrap)
    leader = os.getpgid(job)
    bash.type(CTRL_Z)
    bash.expect("prompt>")
    bash.type("kill %1\n")
    assert bash.ending_of(leader) == "Terminated"


def test_a_stopped_job_that_is_killed_by_its_pid_ends(bash, start, wrap):
    job = start(wrap)
    leader = os.getpgid(job)
    bash.type(CTRL_Z)
    bash.expect("prompt>")
    os.kill(job, signal.SIGKILL)
    assert bash.ending_of(leader) == "Killed"


def test_a_signal_to_a_group_that_stays_stopped_for_a_while_comes_once(bash, start, wrap):
    # A real-time signal is queued each time, and the highest is passed on last.
    count = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN, signal.SIGRTMAX])
def input():
    while not signal.sigtimedwait([signal.SIGRTMAX], 0.05):
        pass
    return len(list(iter(lambda: signal.sigtimedwait([signal.SIGRTMIN], 0), None)))
"""
    job = start(wrap, first=count)
    bash.type(CTRL_Z)
    bash.expect("prompt>")
    os.killpg(os.getpgid(job), signal.SIGRTMIN)
    os.kill(os.getpgid(job), signal.SIGRTMAX)
    time.sleep(1.2)  # A running supervisor disregards what the watcher saw over a second ago.
    bash.type("fg\n")
    assert bash.expect(r"got=(\w+);") == "1"


def test_a_stopped_job_that_is_continued_by_its_pid_takes_the_supervisor_along(bash, start):
    job = start(supervised, first="import time; input = lambda: time.sleep(120)")
    bash.type(CTRL_Z)
    bash.expect("prompt>")
    supervisor = os.getpgid(job)
    assert state_of(supervisor) == "T"
    os.kill(job, signal.SIGCONT)
    wait_until(lambda: state_of(supervisor) != "T")


def test_stopping_and_continuing_the_supervisor_does_so_to_the_job(bash, start):
    job = start(supervised, first="import time; input = lambda: time.sleep(120)", after="&")
    supervisor = os.getpgid(job)
    os.kill(supervisor, signal.SIGTSTP)
    wait_until(lambda: state_of(job) == state_of(supervisor) == "T")
    os.kill(supervisor, signal.SIGCONT)
    wait_until(lambda: "T" not in (state_of(job), state_of(supervisor)))


def test_a_bare_sigstop_of_the_job_does_not_stop_the_supervisor(bash, start):
    job = start(supervised)
    os.kill(job, signal.SIGSTOP)
    wait_until(lambda: state_of(job) == "T")
    # Only a supervisor that is running can pass this on.
    os.kill(os.getpgid(job), signal.SIGCONT)
    wait_until(lambda: state_of(job) != "T")
    finish(bash)


def test_a_supervisor_that_was_stopped_alone_ends_with_the_job():
    with running(supervised(["sh", "-c", "read line; exit 7"])) as process:
        watcher_of(process.pid)
        process.send_signal(signal.SIGSTOP)
        wait_until(lambda: state_of(process.pid) == "T")
        process.stdin.close()
        assert process.wait(TIMEOUT) == 7


@pytest.mark.parametrize("watcher_lives", [True, False])
def test_the_terminals_signals_come_once(watcher_lives):
    """The supervisor leads the session, as under `ssh -t`, so it alone hears of a hangup."""
    job = python(SIGNAL_PRINTER.replace("os.read(0, 1)", "__import__('time').sleep(120)"))
    with on_terminal(supervised(job), stdout=subprocess.PIPE) as terminal:
        leader = terminal.leader
        read_line(leader.stdout)
        watcher = watcher_of(leader.pid)
        if not watcher_lives:
            os.kill(watcher, signal.SIGKILL)
            terminal.expect("the watcher died")
        terminal.type(CTRL_C)
        assert int(read_line(leader.stdout)) == signal.SIGINT
        terminal.master.close()
        hangup = {int(read_line(leader.stdout)) for _ in range(2)}
        assert hangup == {signal.SIGHUP, signal.SIGCONT}
        leader.send_signal(signal.SIGRTMAX)
        assert int(read_line(leader.stdout)) == signal.SIGRTMAX
