/* Tells a signal that was sent to the supervisor alone from one that the job also got.
 *
 * The kernel does not say whether a signal went to one process or to its whole group. But nobody
 * has a reason to signal the watcher alone. So if the watcher got the same signal from the same
 * sender, it went to the group, or to every process in turn as Slurm and systemd send it. */
#ifndef HW_OS_LINUX_SIGNAL_WITNESS_H
#define HW_OS_LINUX_SIGNAL_WITNESS_H

#include <stdint.h>

#include "os/supervisor.h"

/* How many signals the supervisor holds back at once, and how many the witness remembers. */
#define HW_SIGNALS_KEPT 1024

typedef enum { HW_WITNESS_SILENT, HW_WITNESS_SAW_IT, HW_WITNESS_SAW_NOTHING } hw_testimony;

/* The supervisor's side of the conversation. */
typedef struct {
    hw_witness_pipes pipes;
    bool owes_answer;
} hw_witness;

/* Asks whether the watcher has got this signal since `since_ns`. Each signal that it got answers
 * one question. A witness that fails to answer is not waited for again until it has caught up. */
hw_testimony hw_witness_ask(hw_witness *witness, int signal_number, int sender, int64_t since_ns);

/* Says that the supervisor is about to stop because the job has, or that it is running again. */
void hw_witness_tell_stopped(const hw_witness *witness, bool stopped);

#endif
