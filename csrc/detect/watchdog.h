/* Runs calls into a GPU driver on a thread of their own, so that the caller can stop waiting. */
#ifndef HW_DETECT_WATCHDOG_H
#define HW_DETECT_WATCHDOG_H

#include "base/root.h"

typedef struct {
    /* `work` receives the live machine's root and a copy of `data`. It may outlive the caller, so
     * `data` must not point to anything that the caller frees. If `work` finishes in time, the copy
     * is written back to `data`. */
    void (*work)(hw_root *root, void *data);
    void *data;
    size_t size;
    /* Frees whatever `work` allocated in its copy if it finishes after the timeout. May be NULL. */
    void (*discard)(void *data);
    int64_t timeout_ns;
    /* Polled several times a second while waiting. Returning true ends the wait. */
    bool (*interrupted)(void *context);
    void *context;
} hw_watched_call;

/* Returns HW_OK, HW_TIMED_OUT, HW_INTERRUPTED or HW_NO_MEMORY. After HW_OK the thread has exited.
 * After a timeout or an interrupt it stays blocked in the driver, where nothing can cancel it, and
 * a later call cleans it up once it finishes. */
hw_status hw_watchdog_run(const hw_watched_call *call);

#endif
