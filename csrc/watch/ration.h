/* Limits the CPU time of a kind of work whose cost cannot be known beforehand. */
#ifndef HW_WATCH_RATION_H
#define HW_WATCH_RATION_H

#include "os/thread.h"

#define HW_MS INT64_C(1000000)
#define HW_SECOND (1000 * HW_MS)

/* Work may start while `credit_ns` is positive, and is charged afterwards. */
typedef struct {
    int64_t credit_ns, most_ns, ns_per_second;
} hw_ration;

static inline hw_ration hw_ration_of(int64_t most_ns, int64_t ns_per_second) {
    return (hw_ration){most_ns, most_ns, ns_per_second};
}

static inline void hw_ration_refill(hw_ration *ration, int64_t elapsed_ns) {
    ration->credit_ns += elapsed_ns / HW_MS * ration->ns_per_second / 1000;
    if (ration->credit_ns > ration->most_ns)
        ration->credit_ns = ration->most_ns;
}

/* `since` is what hw_thread_cpu_ns() returned before the work. */
static inline void hw_ration_charge(hw_ration *ration, int64_t since) {
    ration->credit_ns -= hw_thread_cpu_ns() - since;
}

#endif
