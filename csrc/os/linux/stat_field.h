/* Reads one field of a live process's /proc/PID/stat. */
#ifndef HW_OS_LINUX_STAT_FIELD_H
#define HW_OS_LINUX_STAT_FIELD_H

#include <stdbool.h>
#include <stddef.h>

/* `pid` is 0 for this process. Fields are numbered as in proc(5), and `number` is at least 3. */
bool hw_stat_field(int pid, int number, char *field, size_t capacity);

#endif
