#define _GNU_SOURCE
#include "os/linux/signal_relay.h"

#include <string.h>
#include <unistd.h>

#include "os/linux/job_group.h"
#include "os/thread.h"

#define HOLD_NS INT64_C(50000000)
/* On a busy machine, the watcher may see a signal this long before the supervisor does. */
#define WITNESS_LEAD_NS INT64_C(1000000000)
#define SAME_BURST_NS INT64_C(5000000)

bool hw_is_job_control_stop(int signal_number) {
    return signal_number == SIGTSTP || signal_number == SIGTTIN || signal_number == SIGTTOU;
}

/* The terminal sends these to a whole process group, and never to one process. */
static bool is_from_terminal(const hw_held_signal *held) {
    return held->code == SI_KERNEL &&
           (held->number == SIGINT || held->number == SIGQUIT || held->number == SIGWINCH ||
            hw_is_job_control_stop(held->number));
}

/* In the kernel, SIGCONT discards a pending stop signal, and a stop signal discards SIGCONT. */
static void drop_signals_cancelled_by(hw_relay *relay, int number) {
    if (number != SIGCONT && !hw_is_job_control_stop(number))
        return;
    size_t kept = 0;
    for (size_t i = 0; i < relay->count; i++) {
        int other = relay->held[i].number;
        if (number == SIGCONT ? !hw_is_job_control_stop(other) : other != SIGCONT)
            relay->held[kept++] = relay->held[i];
    }
    relay->count = kept;
}

void hw_relay_hold(hw_relay *relay, const siginfo_t *info, int64_t earliest_ns) {
    drop_signals_cancelled_by(relay, info->si_signo);
    relay->held[relay->count++] = (hw_held_signal){.number = info->si_signo,
                                                   .code = info->si_code,
                                                   .sender = info->si_pid,
                                                   .value = info->si_value,
                                                   .earliest_ns = earliest_ns,
                                                   .received_ns = hw_clock_ns()};
}

int64_t hw_relay_due_ns(const hw_relay *relay) {
    if (relay->count == 0)
        return INT64_MAX;
    return relay->held[0].received_ns + (is_from_terminal(&relay->held[0]) ? 0 : HOLD_NS);
}

/* `timeout` signals its child and then at once its group. The job would see the two as one. */
static bool repeats_last_witnessed(const hw_relay *relay, const hw_held_signal *held) {
    const hw_held_signal *last = &relay->last_witnessed;
    return held->number < SIGRTMIN && held->number == last->number &&
           held->sender == last->sender && held->received_ns - last->received_ns < SAME_BURST_NS;
}

static bool went_to_whole_group(hw_relay *relay, const hw_held_signal *held) {
    if (is_from_terminal(held))
        return true;
    hw_testimony testimony = hw_witness_ask(&relay->witness, held->number, held->sender,
                                            held->earliest_ns - WITNESS_LEAD_NS);
    if (testimony == HW_WITNESS_SAW_IT) {
        relay->last_witnessed = *held;
        return true;
    }
    if (testimony == HW_WITNESS_SAW_NOTHING)
        return repeats_last_witnessed(relay, held);
    /* A terminal that hangs up signals the session's leader alone, and later a whole group. */
    bool is_hangup = held->code == SI_KERNEL && (held->number == SIGHUP || held->number == SIGCONT);
    return is_hangup && getsid(0) != getpid();
}

void hw_relay_release_oldest(hw_relay *relay) {
    hw_held_signal held = relay->held[0];
    memmove(relay->held, relay->held + 1, --relay->count * sizeof held);
    if (went_to_whole_group(relay, &held)) {
        if (hw_job_has_split_group(relay->job))
            killpg(relay->job, held.number);
    } else if (held.code == SI_QUEUE) {
        sigqueue(relay->job, held.number, held.value);
    } else {
        kill(relay->job, held.number);
    }
}
