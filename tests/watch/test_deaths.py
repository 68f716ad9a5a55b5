"""Which death is the cause, and whether the kernel's OOM killer was behind it."""

import pytest

from hwcfg._watch.explanation import explain
from hwcfg._watch.record import End, Exit, Process, Signal
from hwcfg._watch.summary import summary_lines
from support.records import GIB
from support.scenarios import found, only_finding, run

KILLED, ABORTED, SEGFAULT, TERMINATED, FAILED = 9, 6, 11, 15, 1 << 8


def kill_at(when, **counters):
    counters = {"group_oom_kills": 1, "host_oom_kills": 1, **counters}
    return lambda time: counters if time >= when else {}


def ranks_end(*deaths, system=lambda time: {}, seconds=100, status=FAILED, **options):
    return run(seconds, system=system, ranks=3, deaths=deaths, status=status, **options)


def test_an_oom_kill_names_the_rank_the_limit_and_what_grew():
    def leak(time, process):
        return {"own_kib": (1024 + 10 * time) << 10} if process.rank == 1 else {}

    system = kill_at(98, limit_hits=1, hit_limit=4 * GIB, hit_level=0)
    deaths = [Exit(2, 97.5, KILLED), Exit(1, 98.2, ABORTED), Exit(3, 98.3, KILLED)]
    finding = only_finding(
        run(100, leak, system, ranks=3, limit=4 * GIB, deaths=deaths, status=FAILED)
    )
    assert (finding.id, finding.ranks) == ("oom-killed", (1,))
    assert "killed rank 1 (pid 1002) at the memory limit of 4 GiB on its cgroup" in finding.message
    assert "490 MiB of the growth was in rank 1" in finding.message
    assert "In all" not in finding.message


@pytest.mark.parametrize(
    ("counters", "words"),
    [
        ({"limit_hits": 1, "hit_limit": 8 * GIB, "hit_level": 2}, "8 GiB on a parent cgroup"),
        ({"host_bytes": 510 * GIB}, "the host's 512 GiB of memory ran out"),
        ({}, "No cgroup that hwcfg can see reached its limit"),
        # Under cgroup v1, the page cache alone keeps hitting the limit.
        ({"host_bytes": 510 * GIB, "limit_hits": 9, "hit_limit": 64 * GIB}, "the host's 512 GiB"),
    ],
)
def test_a_limit_is_blamed_only_if_it_was_reached(counters, words):
    def system(time):
        is_early = time < 98
        return (
            {"host_bytes": counters.get("host_bytes", GIB)}
            if is_early
            else kill_at(0, **counters)(0)
        )

    finding = only_finding(ranks_end(Exit(2, 97.5, KILLED), system=system, limit=64 * GIB))
    assert finding.id == "oom-killed" and words in finding.message


@pytest.mark.parametrize(
    "system", [kill_at(40), kill_at(98, group_oom_kills=0)], ids=["long before", "another cgroup"]
)
def test_an_unrelated_oom_kill_does_not_explain_a_sigkill(system):
    assert found(ranks_end(Exit(2, 97.5, KILLED), system=system)) == ["killed"]


def test_the_hosts_count_serves_where_the_cgroup_has_none():
    def system(time):
        return {"group_oom_kills": None, "host_oom_kills": int(time >= 98)}

    assert found(ranks_end(Exit(2, 97.5, KILLED), system=system)) == ["oom-killed"]


def test_a_kernel_without_the_count_is_not_said_to_have_counted_nothing():
    unknown = {"group_oom_kills": None, "host_oom_kills": None}
    finding = only_finding(ranks_end(Exit(2, 97.5, KILLED), system=lambda time: unknown))
    assert "may have been one" in finding.message


def test_a_victim_whose_status_was_missed_is_still_named():
    finding = only_finding(ranks_end(Exit(3, 97.5, None), system=kill_at(98)))
    assert (finding.id, finding.ranks) == ("oom-killed", (2,))


def test_a_neighbours_kill_is_only_a_note():
    helper = Process(9, 10, 99, 1, "git")
    record = ranks_end(Exit(9, 49.5, None), system=kill_at(50), extra=[helper], status=0)
    explanation = explain([record])
    assert explanation.ok and [note.id for _, note in explanation.notes] == ["oom-kill-nearby"]


def test_the_first_to_die_is_named_and_not_those_that_the_launcher_killed():
    finding = only_finding(ranks_end(Exit(3, 69.5, SEGFAULT), Exit(1, 99.5, KILLED)))
    assert (finding.id, finding.ranks) == ("crashed", (2,))


def test_a_killed_rank_is_the_cause_even_if_a_peer_finished_dying_first():
    finding = only_finding(ranks_end(Exit(1, 97.1, FAILED), Exit(2, 98.5, KILLED)))
    assert (finding.id, finding.ranks) == ("killed", (1,))


def test_deaths_after_a_python_exception_are_no_finding():
    record = ranks_end(Exit(2, 69.5, FAILED), Exit(3, 69.7, ABORTED), Exit(1, 99.5, KILLED))
    explanation = explain([record])
    assert not explanation.findings and not explanation.ok
    assert "rank 1 (pid 1002), which exited with status 1" in explanation.nodes[0].outcome


def test_deaths_after_ctrl_c_are_no_finding():
    record = ranks_end(Exit(1, 99.5, KILLED))
    record.add(Signal(69, 2))
    explanation = explain([record])
    assert not explanation.findings and "sent SIGINT after 69 s" in explanation.nodes[0].outcome


def test_a_signal_that_the_job_survived_does_not_hide_a_later_crash():
    record = ranks_end(Exit(1, 499.5, SEGFAULT), seconds=500)
    record.add(Signal(20, 1))
    assert found(record) == ["crashed"]


def test_each_elastic_restart_has_its_own_finding():
    record = ranks_end(
        Exit(1, 20.5, SEGFAULT),
        Exit(9, 99.5, KILLED),
        extra=[Process(9, 25, 99, 0, "python", 0, 0)],
    )
    assert found(record) == ["crashed", "killed"]


@pytest.mark.parametrize("status", [0, FAILED, "running"])
def test_a_job_may_kill_its_own_small_helper(status):
    helper = Process(9, 10, 99, 0, "tensorboard")
    assert found(run(100, extra=[helper], deaths=[Exit(9, 99.5, KILLED)], status=status)) == []


def test_a_process_of_mp_spawn_has_no_rank_but_its_death_counts():
    child = Process(9, 10, 99, 0, "python")
    finding = only_finding(run(100, extra=[child], deaths=[Exit(9, 99.5, KILLED)], status=FAILED))
    assert finding.id == "killed" and "'python' (pid 99)" in finding.message


def test_a_loader_ends_its_workers_with_sigterm():
    assert explain([run(100, workers=2, deaths=[Exit(1, 99.5, TERMINATED)])]).ok


@pytest.mark.parametrize("seen_status", [SEGFAULT, None])
def test_a_crash_below_a_shell_is_found_from_either_status(seen_status):
    extra = [Process(0, 0, 50, None, "bash"), Process(1, 0, 51, 0, "python")]
    record = run(30, extra=extra, deaths=[Exit(1, 30, seen_status)], status=139 << 8)
    finding = only_finding(record)
    assert "'python' (pid 51) crashed with SIGSEGV" in finding.message


def test_a_shell_that_hides_a_crash_does_not_make_the_run_ok():
    extra = [Process(0, 0, 50, None, "bash"), Process(1, 0, 51, 0, "python")]
    finding = only_finding(run(30, extra=extra, deaths=[Exit(1, 29.5, SEGFAULT)]))
    assert (finding.id, finding.severity) == ("crashed", "warning")


def test_a_record_that_breaks_off_is_never_ok():
    explanation = explain([run(100, status="broken-off")])
    assert not explanation.ok and not explanation.findings


def test_a_script_is_a_shell_whatever_the_kernel_calls_it():
    script = Process(0, 0, 50, None, "train.sh", is_shell=True)
    record = run(30, extra=[script, Process(1, 0, 51, 0, "python")], deaths=[Exit(1, 29.5, KILLED)])
    assert found(record) == ["killed"]


def test_lightning_kills_all_its_ranks_after_an_exception_in_one():
    ranks = [Process(rank, 0, 50 + rank, 0, "python", rank, 1) for rank in (1, 2)]
    deaths = [Exit(1, 27.5, FAILED), Exit(2, 29.9, KILLED)]
    explanation = explain([run(30, extra=ranks, deaths=deaths, status=KILLED)])
    assert not explanation.findings
    assert "local rank 1 (pid 51), which exited with status 1" in explanation.nodes[0].outcome


def test_mp_spawn_kills_the_siblings_of_a_process_that_raised():
    children = [Process(number, 0, 50 + number, 0, "python") for number in (1, 2)]
    deaths = [Exit(1, 19.5, FAILED), Exit(2, 49.5, KILLED)]
    assert found(run(50, extra=children, deaths=deaths, status=FAILED)) == []


def test_one_trials_failure_does_not_excuse_another_ones_crash():
    task = {"rank": 3, "rank_source": 8}
    trials = [Process(number, 0, 50 + number, 0, "python", **task) for number in (1, 2)]
    deaths = [Exit(1, 9.5, FAILED), Exit(2, 19.5, SEGFAULT)]
    record = run(20, extra=[Process(0, 0, 50, None, "bash", **task), *trials], deaths=deaths)
    assert found(record) == ["crashed"]


def test_a_killed_trial_of_a_sweep_that_ends_well_is_a_note():
    record = run(100, extra=[Process(9, 10, 99, 0, "python")], deaths=[Exit(9, 49.5, KILLED)])
    explanation = explain([record])
    assert explanation.ok and [note.id for _, note in explanation.notes] == ["killed"]


def test_what_grew_is_read_from_before_the_kill_freed_the_memory():
    def system(time):
        used = {"group_bytes": GIB // 10 if time >= 97 else 40 * time << 20}
        return used | kill_at(97, limit_hits=1, hit_limit=4 * GIB, hit_level=0)(time)

    finding = only_finding(ranks_end(Exit(2, 97.5, KILLED), system=system, limit=4 * GIB))
    assert "to 3.75 GiB" in finding.message and "all at once" not in finding.message


def test_a_pipeline_does_not_hide_a_trainers_exception():
    extra = [Process(0, 0, 50, None, "bash"), Process(1, 0, 51, 0, "python")]
    explanation = explain([run(30, extra=extra, deaths=[Exit(1, 29.9, FAILED)])])
    assert not explanation.ok and "exited with status 1 just before" in explanation.nodes[0].outcome
    assert explain([run(30, extra=extra, deaths=[Exit(1, 9.9, FAILED)])]).ok


def test_ctrl_c_explains_an_end():
    record = run(30, status=2)
    record.add(Signal(29.9, 2))
    assert summary_lines(explain([record]), None)[0] == (
        "hwcfg: The job was ended by SIGINT after 30 s. That signal came from outside the job."
    )


def test_a_job_whose_status_is_unknown_is_not_ok():
    record = run(100, status="running", attached=True)
    record.add(End(100, None, detached=True))
    assert explain([record]).ok
    record.add(End(100, None))
    assert not explain([record]).ok
