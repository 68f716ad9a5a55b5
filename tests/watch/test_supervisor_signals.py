"""Every signal reaches the job exactly once, whoever it was sent to."""

import contextlib
import ctypes
import os
import signal
import time

import pytest

from support.process import unshared
from support.supervised import (
    READ_EVENTS,
    SIGNAL_PRINTER,
    TIMEOUT,
    children_of,
    outcome,
    python,
    read_line,
    running,
    state_of,
    supervised,
    wait_until,
    watcher_of,
)

pytestmark = pytest.mark.linux
# Stop signals and SIGCONT cancel each other, so they cannot be pending together.
NOT_IN_A_BATCH = ("SIGKILL", "SIGSTOP", "SIGTSTP", "SIGTTIN", "SIGTTOU")


class Job:
    """A job that prints the signals which it gets."""

    def __init__(self, process, supervisor):
        self.process, self.supervisor = process, supervisor
        self.pid = int(read_line(process.stdout))

    def next_signal(self):
        return int(read_line(self.process.stdout))

    def remaining_signals(self):
        """Signals are passed on in order, so all others have come once the highest has."""
        os.kill(self.supervisor, signal.SIGRTMAX)
        return list(iter(self.next_signal, signal.SIGRTMAX))

    def assert_gets_once(self, *numbers):
        # A second copy could merge with the first if that were still pending.
        assert sorted(self.next_signal() for _ in numbers) == sorted(numbers)
        assert self.remaining_signals() == []


@contextlib.contextmanager
def printing_job(first="", watcher=READ_EVENTS):
    with running(supervised(python(f"import os\n{first}{SIGNAL_PRINTER}"), watcher)) as process:
        job = Job(process, process.pid)
        job.watcher = watcher_of(process.pid)
        yield job


@pytest.mark.parametrize("send", ["kill", "killpg"])
def test_every_signal_comes_once(send):
    left_out = {getattr(signal, name) for name in (*NOT_IN_A_BATCH, "SIGRTMAX")}
    numbers = signal.valid_signals() - left_out
    with printing_job() as job:
        for number in numbers:
            getattr(os, send)(job.supervisor, number)
        job.assert_gets_once(*numbers)
        getattr(os, send)(job.supervisor, signal.SIGTSTP)
        job.assert_gets_once(signal.SIGTSTP)


def test_a_signal_to_every_process_in_turn_comes_once():
    """Slurm's --signal and systemd send it so."""

    def send_to_all_promptly():
        start = time.monotonic()
        for pid in (job.supervisor, job.pid, job.watcher):
            os.kill(pid, signal.SIGUSR1)
            time.sleep(0.002)
        was_prompt = time.monotonic() - start < 0.04
        if not was_prompt:  # A busy machine held this process up, so a second copy is right.
            job.remaining_signals()
        return was_prompt

    with printing_job() as job:
        wait_until(send_to_all_promptly)
        job.assert_gets_once(signal.SIGUSR1)


def test_a_signal_to_the_group_does_not_hide_a_later_one_to_the_supervisor():
    with printing_job() as job:
        for send in (os.killpg, os.kill, os.kill, os.killpg):
            send(job.supervisor, signal.SIGTERM)
            job.assert_gets_once(signal.SIGTERM)


def test_real_time_signals_keep_their_count():
    with printing_job() as job:
        for _ in range(100):
            os.kill(job.supervisor, signal.SIGRTMIN)
            os.killpg(job.supervisor, signal.SIGRTMIN)
        assert job.remaining_signals() == [signal.SIGRTMIN] * 200
        # These are more than the supervisor holds at once.
        for _ in range(1500):
            os.kill(job.supervisor, signal.SIGRTMIN)
        assert job.remaining_signals() == [signal.SIGRTMIN] * 1500


def test_a_queued_signal_keeps_its_value():
    job = python("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGRTMIN])
        print(flush=True)
        print(signal.sigwaitinfo([signal.SIGRTMIN]).si_status)  # It shares the value's bytes.
    """)
    with running(supervised(job)) as process:
        read_line(process.stdout)
        ctypes.CDLL(None).sigqueue(process.pid, signal.SIGRTMIN, ctypes.c_void_p(42))
        assert read_line(process.stdout) == "42"


def test_a_signal_from_the_job_to_its_parent_does_not_come_back():
    with printing_job(first=f"os.kill(os.getppid(), {signal.SIGUSR1:d})") as job:
        assert job.remaining_signals() == []


def test_a_job_that_made_its_own_group_still_gets_the_groups_signals():
    with printing_job(first="os.setpgid(0, 0)") as job:
        os.killpg(job.supervisor, signal.SIGINT)
        job.assert_gets_once(signal.SIGINT)


def test_a_job_that_left_a_scripts_group_does_not_get_that_groups_signals():
    script = ["sh", "-c", 'trap : USR1; "$@"; exit', "sh"]
    command = supervised(python(f"import os; os.setpgid(0, 0){SIGNAL_PRINTER}"))
    with running([*script, *command]) as process:
        job = Job(process, wait_until(lambda: children_of(process.pid))[0])
        watcher_of(job.supervisor)
        os.killpg(process.pid, signal.SIGUSR1)
        assert job.remaining_signals() == []


def test_signals_still_come_once_after_the_watcher_has_raised():
    with printing_job(watcher="raise ValueError") as job:
        assert "ValueError" in read_line(job.process.stderr)
        os.killpg(job.supervisor, signal.SIGTERM)
        job.assert_gets_once(signal.SIGTERM)


@pytest.mark.parametrize(("name", "state"), [("SIGKILL", "Z"), ("SIGSTOP", "T")])
def test_signals_are_passed_on_without_the_watcher(name, state):
    with printing_job() as job:
        os.kill(job.watcher, getattr(signal, name))
        wait_until(lambda: state_of(job.watcher) == state)
        os.kill(job.supervisor, signal.SIGTERM)
        job.assert_gets_once(signal.SIGTERM)


def test_timeout_ends_the_job_as_it_does_without_hwcfg():
    with running(["timeout", "120", *supervised(python(SIGNAL_PRINTER))]) as process:
        job = Job(process, wait_until(lambda: children_of(process.pid))[0])
        watcher_of(job.supervisor)
        process.send_signal(signal.SIGALRM)
        # It signals its child and then its group, so a job can see one SIGTERM or two.
        received = [job.next_signal(), *job.remaining_signals()]
        assert received.count(signal.SIGTERM) in (1, 2)
        process.stdin.close()
        assert process.wait(TIMEOUT) == 124


def in_container(command):
    return [*unshared("user"), "--pid", "--fork", "--mount-proc", *command]


def skip_without_containers():
    if outcome(in_container(["true"]))[0] != 0:
        pytest.skip("not permitted to create a pid namespace")


def test_a_containers_first_process_passes_signals_on():
    skip_without_containers()
    with running(in_container(supervised(python(SIGNAL_PRINTER)))) as process:
        job = Job(process, wait_until(lambda: children_of(process.pid))[0])
        assert job.pid == 2
        os.kill(job.supervisor, signal.SIGTERM)
        job.assert_gets_once(signal.SIGTERM)


def test_a_containers_first_process_gives_a_fatal_signal_as_a_status():
    skip_without_containers()
    assert outcome(in_container(supervised(["sh", "-c", "kill -KILL $$"])))[0] == 137
