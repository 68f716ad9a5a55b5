/* A failure with its message. A function that takes an `hw_error` fills it, and returns false or
 * NULL, when it fails. */
#ifndef HW_BASE_ERROR_H
#define HW_BASE_ERROR_H

#include <stdbool.h>

#include "base/status.h"

typedef enum {
    HW_ERROR_DEVICE,
    HW_ERROR_GPU_FULL,
    HW_ERROR_HOST_FULL,
    HW_ERROR_BAD_FILE, /* `message` says what is wrong with the file at `path` */
    HW_ERROR_IO,       /* `code` is the errno of a call on the file at `path` */
} hw_error_kind;

typedef struct {
    hw_error_kind kind;
    char message[512];
    const char *path; /* borrowed from the open file or from the caller */
    int code;
} hw_error;

/* Both fill `error` and return false. */
bool hw_fail(hw_error *error, hw_error_kind kind, const char *format, ...) HW_PRINTF(3);
bool hw_fail_host_full(hw_error *error);

#endif
