/* A root for the running machine that keeps the files it reads open, for reading them every second.
 */
#ifndef HW_WATCH_KEPT_ROOT_H
#define HW_WATCH_KEPT_ROOT_H

#include "base/root.h"

/* It reads files only, and remembers those that are absent. Close it with hw_root_close. */
bool hw_open_kept_root(hw_root *root);
/* Closes the files, so that the next read looks for each again. */
void hw_kept_root_forget(hw_root *root);

#endif
