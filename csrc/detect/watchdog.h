/* Runs calls into a GPU driver on a thread of their own, so that the caller can stop waiting. */
#ifndef HW_DETECT_WATCHDOG_H
#define HW_DETECT_WATCHDOG_H

#include "base/root.h"

typedef struct {
    /* Gets the live machine's root and a copy of `data`, which must therefore point to nothing
     * that the caller frees. The copy replaces `data` if the work ends in time. */
    void (*work)(hw_root *root, void *data);
    void *data;
    size_t size;
    /* Frees what late work left in its copy; may be NULL. */
    void (*discard)(void *data);
    int64_t timeout_ns;
    /* Asked a few times a second while waiting. */
    bool (*interrupted)(void *context);
    void *context;
} hw_watched_call;

/* HW_OK, HW_TIMED_OUT, HW_INTERRUPTED or HW_NO_MEMORY. The thread is gone after HW_OK. Otherwise
 * it stays in the driver, where nothing can cancel it, and a later call cleans up after it. */
hw_status hw_watchdog_run(const hw_watched_call *call);

#endif
