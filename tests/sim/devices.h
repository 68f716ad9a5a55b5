/* The simulated machine, as tests/support/sim.py describes it in the environment. */
#ifndef SIM_DEVICES_H
#define SIM_DEVICES_H

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIM_MAX_DEVICES 160

/* A card, or a MIG slice of the card at `parent`. Cards are listed in NVML's order. */
typedef struct {
    int parent; /* -1 for a card */
    int major, minor;
    int bus;
    int speed; /* CUDA lists the fastest device first */
    int integrated, mig_mode;
    int device_id, units, cores;
    int handle_error, query_error, memory_error; /* NVML's codes; 0 for none */
    unsigned long long total, reserved, used;    /* bytes; CUDA's total is total - reserved */
    char uuid[96], name[96];
} sim_device;

static inline int sim_read_devices(sim_device devices[SIM_MAX_DEVICES]) {
    char *rest = getenv("SIM_GPUS");
    int count = 0;
    for (; rest && *rest && count < SIM_MAX_DEVICES; count++) {
        sim_device *d = &devices[count];
        int *numbers[] = {&d->parent,      &d->major,        &d->minor,     &d->bus,
                          &d->speed,       &d->integrated,   &d->mig_mode,  &d->handle_error,
                          &d->query_error, &d->memory_error, &d->device_id, &d->units,
                          &d->cores};
        for (size_t i = 0; i < sizeof numbers / sizeof numbers[0]; i++)
            *numbers[i] = (int)strtol(rest, &rest, 10);
        d->total = strtoull(rest, &rest, 10);
        d->reserved = strtoull(rest, &rest, 10);
        d->used = strtoull(rest, &rest, 10);
        int size = 0;
        if (sscanf(rest, " %95s %95[^;];%n", d->uuid, d->name, &size) != 2 || size == 0)
            abort();
        rest += size;
    }
    return count;
}

/* Logs a call to the file SIM_LOG, then applies SIM_FAULTS (such as ",cuInit=803,"). Returns the
 * error code that the call must fail with, or 0. */
static inline int sim_enter(const char *function) {
    const char *log = getenv("SIM_LOG");
    int file = log ? open(log, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600) : -1;
    if (file >= 0) {
        dprintf(file, "%d %s\n", (int)getpid(), function);
        close(file);
    }
    const char *faults = getenv("SIM_FAULTS");
    if (!faults)
        return 0;
    char key[80];
    snprintf(key, sizeof key, ",%s=", function);
    const char *fault = strstr(faults, key);
    if (!fault)
        return 0;
    fault += strlen(key);
    if (strncmp(fault, "crash", 5) == 0)
        raise(SIGKILL);
    if (strncmp(fault, "slow", 4) == 0)
        usleep(200000);
    if (strncmp(fault, "noisy", 5) == 0)
        dprintf(STDOUT_FILENO, "a warning from the driver, with no final newline");
    while (strncmp(fault, "hang", 4) == 0)
        pause();
    return (int)strtol(fault, NULL, 10);
}

/* Returns the device with this CUDA ordinal. Returns NULL if there is no such device, before
 * cuInit, and in a process that was forked after cuInit. The simulated driver defines it. */
const sim_device *sim_driver_device(int ordinal);

#endif
