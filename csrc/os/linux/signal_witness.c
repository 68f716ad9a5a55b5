#define _GNU_SOURCE
#include "os/linux/signal_witness.h"

#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <sys/signalfd.h>
#include <unistd.h>

#include "os/linux/pidfd.h"
#include "os/linux/stat_field.h"
#include "os/thread.h"

#define ANSWER_WAIT_MS 1000
/* How often the witness checks whether the supervisor needs waking. */
#define CHECK_MS 1000
#define CHECK_WHILE_STOPPED_MS 100
#define STATE_FIELD 3

typedef enum { ASKS, STOPS, RESUMES } message_kind;

typedef struct {
    int signal_number, sender;
    int64_t time_ns;
} sighting;

typedef struct {
    int64_t kind;
    sighting wanted;
} message;

/* The supervisor's side */

static bool send_message(const hw_witness *witness, message sent) {
    return write(witness->pipes.questions, &sent, sizeof sent) == sizeof sent;
}

static hw_testimony await_answer(hw_witness *witness, int wait_ms) {
    struct pollfd answers = {.fd = witness->pipes.answers, .events = POLLIN};
    char saw_it = 0;
    witness->owes_answer = poll(&answers, 1, wait_ms) != 1 || read(answers.fd, &saw_it, 1) != 1;
    if (witness->owes_answer)
        return HW_WITNESS_SILENT;
    return saw_it ? HW_WITNESS_SAW_IT : HW_WITNESS_SAW_NOTHING;
}

hw_testimony hw_witness_ask(hw_witness *witness, int signal_number, int sender, int64_t since_ns) {
    if (witness->owes_answer && await_answer(witness, 0) == HW_WITNESS_SILENT)
        return HW_WITNESS_SILENT;
    if (!send_message(witness, (message){ASKS, {signal_number, sender, since_ns}}))
        return HW_WITNESS_SILENT;
    return await_answer(witness, ANSWER_WAIT_MS);
}

void hw_witness_tell_stopped(const hw_witness *witness, bool stopped) {
    send_message(witness, (message){.kind = stopped ? STOPS : RESUMES});
}

/* The watcher's side */

typedef struct {
    int job, supervisor, signals;
    hw_witness_pipes pipes;
    bool supervisor_follows_job;
    /* A ring, in which `next` is the oldest. A sighting that has been used has signal number 0. */
    sighting seen[HW_SIGNALS_KEPT];
    size_t next;
} witness_state;

static void note_signals(witness_state *state) {
    struct signalfd_siginfo info;
    while (read(state->signals, &info, sizeof info) == sizeof info) {
        state->seen[state->next] =
            (sighting){(int)info.ssi_signo, (int)info.ssi_pid, hw_clock_ns()};
        state->next = (state->next + 1) % HW_SIGNALS_KEPT;
    }
}

static bool use_sighting(witness_state *state, sighting wanted) {
    for (size_t i = 0; i < HW_SIGNALS_KEPT; i++) {
        sighting *seen = &state->seen[(state->next + i) % HW_SIGNALS_KEPT];
        if (seen->signal_number == wanted.signal_number && seen->sender == wanted.sender &&
            seen->time_ns >= wanted.time_ns) {
            seen->signal_number = 0;
            return true;
        }
    }
    return false;
}

/* Returns false once the supervisor is gone. */
static bool handle_message(witness_state *state) {
    message received;
    if (read(state->pipes.questions, &received, sizeof received) != sizeof received)
        return false;
    if (received.kind != ASKS) {
        state->supervisor_follows_job = received.kind == STOPS;
        return true;
    }
    note_signals(state);
    char saw_it = (char)use_sighting(state, received.wanted);
    return write(state->pipes.answers, &saw_it, 1) == 1;
}

static char state_of(int pid) {
    char field[2] = "";
    hw_stat_field(pid, STATE_FIELD, field, sizeof field);
    return field[0];
}

/* Someone may continue or kill the job by its own pid, which a stopped supervisor cannot notice. */
static void wake_supervisor_if_left_behind(const witness_state *state) {
    if (state_of(state->supervisor) != 'T')
        return;
    char job = state_of(state->job);
    bool job_has_ended = job == 'Z' || job == '\0', job_is_stopped = job == 'T' || job == 't';
    if (job_has_ended || (state->supervisor_follows_job && !job_is_stopped))
        kill(state->supervisor, SIGCONT);
}

static void *bear_witness(void *argument) {
    witness_state *state = argument;
    struct pollfd sources[] = {{.fd = state->signals, .events = POLLIN},
                               {.fd = state->pipes.questions, .events = POLLIN},
                               {.fd = hw_open_pidfd(state->job), .events = POLLIN}};
    for (;;) {
        /* While a pidfd will report the job's end, there is no need to wake up and look. */
        int idle_ms = sources[2].fd >= 0 ? -1 : CHECK_MS;
        int ready =
            poll(sources, 3, state->supervisor_follows_job ? CHECK_WHILE_STOPPED_MS : idle_ms);
        if (ready > 0 && sources[2].revents) {
            close(sources[2].fd);
            sources[2].fd = -1;
        } else if (ready <= 0)
            wake_supervisor_if_left_behind(state);
        else if (sources[1].revents && !handle_message(state))
            return NULL;
        else
            note_signals(state);
    }
}

bool hw_witness_start(int job, int supervisor, hw_witness_pipes pipes) {
    static witness_state state;
    pthread_t thread;
    sigset_t all;
    sigfillset(&all);
    state.job = job;
    state.supervisor = supervisor;
    state.pipes = pipes;
    state.signals = signalfd(-1, &all, SFD_NONBLOCK | SFD_CLOEXEC);
    /* hw_thread_start would unblock the fault signals, which can also be sent to a group. */
    return state.signals >= 0 && pthread_create(&thread, NULL, bear_witness, &state) == 0;
}
