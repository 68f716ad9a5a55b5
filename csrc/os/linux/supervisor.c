/* The supervisor's loop. It takes signals, reaps children, and stops and ends as the job does. */
#define _GNU_SOURCE
#include "os/supervisor.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "os/linux/job_group.h"
#include "os/linux/signal_relay.h"
#include "os/thread.h"

#define SECOND_NS INT64_C(1000000000)
#define NEVER INT64_MAX
/* The time that the watcher has for its summary. A signal shortens it, but not to nothing, since
 * the signal that ended the job may reach the supervisor a moment after the job's end. */
#define SUMMARY_NS (5 * SECOND_NS)
#define HURRIED_SUMMARY_NS SECOND_NS
#define SUMMARY_POLL_MS 20
/* A killed watcher can stay inside a GPU driver for ever. */
#define WATCHER_EXIT_NS (SECOND_NS / 4)
/* A job that handles Ctrl-Z may tidy up for this long, and then stop itself with SIGSTOP. */
#define CTRL_Z_HANDLER_NS (5 * SECOND_NS)
/* The supervisor gets no signal when the terminal stops a child of the job, so it has to look. */
#define TERMINAL_CHECK_NS SECOND_NS

typedef struct {
    const hw_supervision *given;
    hw_relay relay;
    /* This is 0 once the watcher has been reaped. */
    int watcher;
    bool watcher_dismissed;
    bool job_has_ended, hurried;
    int job_status;
    /* The signal that stopped the job, or 0 while it runs. */
    int job_stop_signal;
    /* Until this time, a SIGSTOP of the job counts as its answer to Ctrl-Z. */
    int64_t stop_expected_until_ns;
    /* When the supervisor stopped, until it has taken the signals that came meanwhile. */
    int64_t stopped_at_ns;
} supervisor;

static int64_t earlier(int64_t a, int64_t b) {
    return a < b ? a : b;
}

/* The pipe does not block, so the event is lost if the watcher has stopped reading. */
static bool report(const supervisor *self, int32_t pid, int32_t value) {
    int32_t event[] = {pid, value};
    return write(self->given->events, event, sizeof event) == sizeof event;
}

static bool asks_to_end(int number) {
    return number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT;
}

/* A child's SIGCHLD, the supervisor's own SIGPIPE, the witness's SIGCONT and whatever the job sends
 * to its parent or its group are not for the job. */
static bool is_for_job(const supervisor *self, const siginfo_t *info) {
    if (info->si_code > 0)
        return info->si_signo != SIGCHLD;
    int sender = info->si_pid;
    /* A sender outside the container has pid 0. */
    return sender == 0 ||
           (sender != getpid() && sender != self->given->job && sender != self->given->watcher);
}

static void take_signal(supervisor *self, const siginfo_t *info) {
    int64_t now = hw_clock_ns();
    if (asks_to_end(info->si_signo)) {
        if (is_for_job(self, info))
            report(self, 0, info->si_signo);
        self->hurried = self->job_has_ended;
    }
    if (hw_is_job_control_stop(info->si_signo))
        self->stop_expected_until_ns = now + CTRL_Z_HANDLER_NS;
    else if (info->si_signo == SIGCONT)
        self->stop_expected_until_ns = 0;
    if (!self->job_has_ended && is_for_job(self, info))
        hw_relay_hold(&self->relay, info, earlier(now, self->stopped_at_ns));
}

/* Waits for a signal until `deadline_ns`, and takes all that are pending. */
static void take_signals(supervisor *self, int64_t deadline_ns) {
    sigset_t all;
    sigfillset(&all);
    int64_t left = deadline_ns - earlier(deadline_ns, hw_clock_ns());
    struct timespec wait = {.tv_sec = left / SECOND_NS, .tv_nsec = left % SECOND_NS};
    siginfo_t info;
    const struct timespec *limit = deadline_ns == NEVER ? NULL : &wait;
    while (self->relay.count < HW_SIGNALS_KEPT && sigtimedwait(&all, &info, limit) > 0) {
        take_signal(self, &info);
        wait = (struct timespec){0};
        limit = &wait;
    }
    self->stopped_at_ns = NEVER;
}

static void note_job_change(supervisor *self, int status) {
    self->job_stop_signal = WIFSTOPPED(status) ? WSTOPSIG(status) : 0;
    if (WIFEXITED(status) || WIFSIGNALED(status)) {
        self->job_has_ended = true;
        self->job_status = status;
        self->relay.count = 0;
    }
}

static void reap_children(supervisor *self) {
    int pid, status;
    while ((pid = waitpid(-1, &status, WNOHANG | WUNTRACED | WCONTINUED)) > 0) {
        if (pid == self->given->job && !self->job_has_ended)
            note_job_change(self, status);
        if (!WIFEXITED(status) && !WIFSIGNALED(status))
            continue;
        if (pid != self->watcher) {
            report(self, pid, status);
            continue;
        }
        self->watcher = 0;
        if (!self->watcher_dismissed)
            self->given->on_watcher_lost(self->given->context, status);
    }
}

/* Lets a signal do to this process what it does by default, and blocks it again. */
static void suffer(int number) {
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    kill(getpid(), number);
    sigprocmask(SIG_UNBLOCK, &only, NULL);
    sigprocmask(SIG_BLOCK, &only, NULL);
}

/* A shell takes the terminal back only when its own child stops. A debugger or a throttling tool
 * that sends the job SIGSTOP is no reason to, since it will continue the job alone. */
static void stop_if_job_control_stopped_job(supervisor *self) {
    int number = self->job_stop_signal;
    bool answers_ctrl_z = number == SIGSTOP && hw_clock_ns() < self->stop_expected_until_ns;
    if (!hw_is_job_control_stop(number) && !answers_ctrl_z)
        return;
    self->stopped_at_ns = hw_clock_ns();
    hw_witness_tell_stopped(&self->relay.witness, true);
    suffer(number);
    hw_witness_tell_stopped(&self->relay.witness, false);
}

static void follow_job(supervisor *self) {
    int terminal = hw_job_terminal_open();
    for (reap_children(self); !self->job_has_ended; reap_children(self)) {
        if (hw_job_terminal_hand_over(terminal, self->given->job, self->job_stop_signal))
            self->job_stop_signal = 0;
        if (self->relay.count == 0)
            stop_if_job_control_stopped_job(self);
        int64_t due_ns = hw_relay_due_ns(&self->relay);
        if (self->relay.count == HW_SIGNALS_KEPT)
            hw_sleep_ns(due_ns - earlier(due_ns, hw_clock_ns()));
        take_signals(self,
                     earlier(due_ns, terminal < 0 ? NEVER : hw_clock_ns() + TERMINAL_CHECK_NS));
        if (hw_relay_due_ns(&self->relay) <= hw_clock_ns())
            hw_relay_release_oldest(&self->relay);
    }
    if (terminal >= 0)
        close(terminal);
}

/* Returns false if the watcher is still at work when its time is up. */
static bool await_summary(supervisor *self) {
    int64_t start = hw_clock_ns();
    struct pollfd finished = {.fd = self->given->finished, .events = POLLIN};
    while (self->watcher && poll(&finished, 1, SUMMARY_POLL_MS) != 1) {
        take_signals(self, 0);
        reap_children(self);
        if (hw_clock_ns() - start > (self->hurried ? HURRIED_SUMMARY_NS : SUMMARY_NS))
            return false;
    }
    return true;
}

static void dismiss_watcher(supervisor *self) {
    self->watcher_dismissed = true;
    if (self->watcher)
        kill(self->watcher, SIGKILL);
    int64_t deadline_ns = hw_clock_ns() + WATCHER_EXIT_NS;
    while (self->watcher && hw_clock_ns() < deadline_ns) {
        take_signals(self, deadline_ns);
        reap_children(self);
    }
}

int hw_supervise(const hw_supervision *supervision) {
    supervisor self = {
        .given = supervision,
        .relay = {.job = supervision->job, .witness = {.pipes = supervision->witness}},
        .watcher = supervision->watcher,
        .stopped_at_ns = NEVER,
    };
    follow_job(&self);
    if (self.watcher)
        kill(self.watcher, SIGCONT);
    if (!await_summary(&self))
        supervision->on_watcher_lost(supervision->context, -1);
    dismiss_watcher(&self);
    return self.job_status;
}

void hw_process_die_of(int signal_number) {
    /* A core of this process could overwrite the job's. Unlike a limit of 0 on its size, this also
     * holds where cores are piped to a program. */
    prctl(PR_SET_DUMPABLE, 0, 0, 0, 0);
    suffer(signal_number);
}
