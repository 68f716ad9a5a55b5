/* Tests the watchdog with work that finishes in time, work that times out, and an interrupt. */
#include "check.h"
#include "detect/watchdog.h"
#include "os/atomic.h"
#include "os/thread.h"

#define MILLISECOND INT64_C(1000000)
#define MINUTE (60000 * MILLISECOND)

static hw_atomic released;
static int discarded;

static void answer(hw_root *root, void *data) {
    *(int *)data += root->live;
}

static void answer_when_released(hw_root *root, void *data) {
    while (!hw_atomic_load(&released))
        hw_sleep_ns(MILLISECOND);
    answer(root, data);
}

static void discard(void *data) {
    discarded += *(int *)data;
}

static bool flag_is_set(void *flag) {
    return *(bool *)flag;
}

static hw_status run(void (*work)(hw_root *, void *), int *number, int64_t ns, bool interrupt) {
    hw_watched_call call = {.work = work, .size = sizeof *number, .discard = discard};
    call.data = number;
    call.timeout_ns = ns;
    call.interrupted = flag_is_set;
    call.context = &interrupt;
    return hw_watchdog_run(&call);
}

int main(void) {
    int number = 10, other = 0;
    CHECK(run(answer, &number, MINUTE, false) == HW_OK && number == 11);
    CHECK(run(answer_when_released, &number, MINUTE, true) == HW_INTERRUPTED);
    CHECK(run(answer_when_released, &number, MILLISECOND, false) == HW_TIMED_OUT);
    CHECK(discarded == 0);

    /* Both abandoned calls now finish, each on its own copy of the data. A later call frees
     * them. */
    hw_atomic_store(&released, 1);
    for (int64_t end = hw_clock_ns() + MINUTE; discarded < 24 && hw_clock_ns() < end;)
        run(answer, &other, MINUTE, false);
    CHECK(discarded == 24 && number == 11);
    return check_result();
}
