"""run_with_deadline() passes on a call's outcome, or stops waiting for it."""

import threading
import time

import pytest

from hwcfg._base.deadline import DeadlinePassed, run_with_deadline
from support.process import evaluate

LONG_SECONDS = 60


@pytest.fixture
def hang():
    """A function that blocks until the test has ended."""
    test_ended = threading.Event()
    yield lambda: test_ended.wait(LONG_SECONDS)
    test_ended.set()


@pytest.mark.parametrize("value", [42, None, ValueError("returned, not raised")], ids=repr)
def test_the_value_is_returned(value):
    assert run_with_deadline(lambda: value, LONG_SECONDS) is value


def test_a_call_that_outlasts_several_polls_is_waited_for():
    assert run_with_deadline(lambda: time.sleep(0.2) or "done", LONG_SECONDS) == "done"


@pytest.mark.parametrize("error", [OSError("lost"), TimeoutError("own"), SystemExit(3)], ids=repr)
def test_the_exception_is_raised_in_the_caller(error):
    def fail():
        raise error

    with pytest.raises(type(error)) as caught:
        run_with_deadline(fail, LONG_SECONDS)
    assert caught.value is error


def test_a_call_that_hangs_times_out_at_the_deadline(hang):
    start = time.monotonic()
    with pytest.raises(DeadlinePassed, match=r"no answer in 0\.2 s") as caught:
        run_with_deadline(hang, 0.2)
    assert 0.2 <= time.monotonic() - start < LONG_SECONDS / 2
    assert isinstance(caught.value, TimeoutError)


def test_give_up_is_asked_repeatedly_and_ends_the_wait_early(hang):
    answers = [False, False, True]
    start = time.monotonic()
    with pytest.raises(DeadlinePassed):
        run_with_deadline(hang, LONG_SECONDS, give_up=lambda: answers.pop(0))
    assert answers == []
    assert time.monotonic() - start < LONG_SECONDS / 2


def test_a_call_that_still_hangs_does_not_keep_the_process_alive():
    code = """
        import threading
        from hwcfg._base.deadline import DeadlinePassed, run_with_deadline

        try:
            run_with_deadline(threading.Event().wait, 0.01)
        except DeadlinePassed:
            result = "timed out"
    """
    assert evaluate(code) == "timed out"
