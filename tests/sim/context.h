/* The simulated driver's context functions, which the simulated runtime and the tests call. */
#ifndef SIM_CONTEXT_H
#define SIM_CONTEXT_H

#include <cuda.h>

#include "sim/devices.h"

/* Returns the device of the calling thread's context, or -1 if it has no context. */
int sim_current_device(void);
int sim_has_context(int device);

/* Counts a call, and blocks while sim_hold names its function. Returns the error code that the call
 * must fail with, or 0. */
int sim_call(const char *function);
long sim_call_count(const char *function);
/* Makes the nth call from now fail, or no call if nth is 0. Afterwards, sim_failed_call returns the
 * name of the function that failed. */
void sim_fail_call(long nth, int code);
const char *sim_failed_call(void);
/* Blocks calls to this function until sim_hold is called again. Pass "" to block nothing. */
void sim_hold(const char *function);
int sim_held_calls(void);

#endif
