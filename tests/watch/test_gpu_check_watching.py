"""scripts/gpu_check.sh rarely runs on a GPU, so its part `watching` is tested here."""

from support import REPOSITORY, live_cards, sim
from support.process import evaluate

# This job stands in for the one that needs CUDA.
CODE = f"""
import sys
sys.path.insert(0, {str(REPOSITORY / "scripts")!r})
from gpu_checks import watching
watching.require = lambda package: None
watching.SETTLE_SECONDS, watching.COST_SECONDS = 0.01, 0.2
watching.JOB = '''
import time
from support.live_cards import set_readings, training
set_readings(training())
print("started", flush=True)
time.sleep(600)
'''
smi = {{"utilization.gpu": "100", "memory.used": "40454", "power.draw": "590.12"}}
watching.nvidia_smi = lambda address, field: smi[field]
rows = [*watching.against_nvidia_smi(), *watching.cost()]
result = {{row.measure: [row.ours, row.met] for row in rows}}
"""


def test_it_shows_where_the_readings_differ_from_nvidia_smi_and_what_they_cost(tmp_path):
    rows = evaluate(CODE, env=live_cards.environment(tmp_path, [sim.H100]))
    assert rows["utilization.gpu"] == ["95 %", True] and rows["power.draw"] == ["600 W", True]
    assert rows["memory.used"] == ["40000 MiB", False]
    assert rows["energy counter's rate"] == ["0 W", False]
    assert rows["The job's PID"][0] == "is listed"
    assert rows["The monitor's CPU"][0].endswith("% of a core")
