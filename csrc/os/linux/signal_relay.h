/* Decides which of the supervisor's signals the job still needs, and sends it those. */
#ifndef HW_OS_LINUX_SIGNAL_RELAY_H
#define HW_OS_LINUX_SIGNAL_RELAY_H

#include <signal.h>
#include <stddef.h>

#include "os/linux/signal_witness.h"

typedef struct {
    int number, code, sender;
    union sigval value;
    /* It was sent between these two times, which differ if the supervisor was stopped. */
    int64_t earliest_ns, received_ns;
} hw_held_signal;

/* Holds each signal briefly, since a sender that goes through the processes one by one may not have
 * reached the watcher yet. */
typedef struct {
    int job;
    hw_witness witness;
    hw_held_signal held[HW_SIGNALS_KEPT];
    size_t count;
    hw_held_signal last_witnessed;
} hw_relay;

/* Whether this is one of the signals with which a terminal stops a job. */
bool hw_is_job_control_stop(int signal_number);

/* There must be room: `count` is below HW_SIGNALS_KEPT. */
void hw_relay_hold(hw_relay *relay, const siginfo_t *info, int64_t earliest_ns);
/* When the oldest held signal is due, or INT64_MAX if none is held. */
int64_t hw_relay_due_ns(const hw_relay *relay);
/* Sends the oldest held signal to the job, unless the job has already got it. */
void hw_relay_release_oldest(hw_relay *relay);

#endif
