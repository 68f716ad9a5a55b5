"""A child that is forked while another thread plans can plan too."""

import pytest

from support.process import evaluate


@pytest.mark.linux
def test_a_fork_inherits_no_lock_from_a_plan_in_progress():
    """The planning thread is paused in the search's innermost lazy value during the fork."""
    code = """
        import os, signal, threading
        from hwcfg._cost.step import TrainingStep

        inside, forked, peak_bytes = threading.Event(), threading.Event(), TrainingStep.peak_bytes

        def paused_peak_bytes(self, micro_batch):
            if threading.current_thread().name == "planner":
                inside.set()
                forked.wait()
            return peak_bytes(self, micro_batch)

        TrainingStep.peak_bytes = paused_peak_bytes
        threading.Thread(target=lambda: hwcfg.plan(1, gpu="H100"), name="planner").start()
        inside.wait()
        if not os.fork():
            signal.alarm(20)
            os._exit(int(not hwcfg.plan(1, gpu="H100").fits))
        forked.set()
        result = os.waitstatus_to_exitcode(os.wait()[1])
    """
    assert evaluate(code) == 0
