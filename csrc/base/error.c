#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>

bool hw_fail(hw_error *error, hw_error_kind kind, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(error->message, sizeof error->message, format, arguments);
    va_end(arguments);
    error->kind = kind;
    return false;
}

bool hw_fail_host_full(hw_error *error) {
    return hw_fail(error, HW_ERROR_HOST_FULL, "the host is out of memory");
}
