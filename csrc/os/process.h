/* The calling process: its identity, pages and libraries. */
#ifndef HW_OS_PROCESS_H
#define HW_OS_PROCESS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

int64_t hw_process_id(void);
/* Registers `reset` to run in the child of every later fork, which has only the forking thread. */
void hw_process_after_fork(void (*reset)(void));

size_t hw_page_size(void);
/* Zeroed pages that take no memory until written, so they land on the writer's NUMA node. With
 * `huge` they are aligned for huge pages, which are used if the OS grants them. NULL on failure. */
void *hw_pages_allocate(size_t size, bool huge);
void hw_pages_free(void *pages, size_t size);

typedef void (*hw_function)(void);

/* Loads a library for the life of the process, or writes the loader's reason to `error`. On
 * Windows a bare name is looked for in the system folder only. */
void *hw_library_open(const char *name, char *error, size_t capacity);
/* Returns the library if the process has already loaded it, else NULL. */
void *hw_library_loaded(const char *name);
hw_function hw_library_function(void *library, const char *name);

#endif
