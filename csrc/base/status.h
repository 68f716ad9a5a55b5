/* Status codes and small macros that every layer shares. */
#ifndef HW_BASE_STATUS_H
#define HW_BASE_STATUS_H

#include <stdint.h>

typedef enum {
    HW_OK = 0,
    HW_ABSENT,
    HW_DENIED,
    HW_INVALID,
    HW_TOO_LARGE,
    HW_NO_MEMORY,
    HW_INTERRUPTED,
    HW_TIMED_OUT,
    HW_FAILED
} hw_status;

/* Numeric facts are int64_t, and this value becomes None. */
#define HW_UNKNOWN INT64_C(-1)

#define HW_COUNT(array) (sizeof(array) / sizeof((array)[0]))

#if defined(__MINGW32__) && !defined(__clang__)
#define HW_PRINTF(format_index)                                                                    \
    __attribute__((format(gnu_printf, format_index, (format_index) + 1)))
#elif defined(__GNUC__)
#define HW_PRINTF(format_index) __attribute__((format(printf, format_index, (format_index) + 1)))
#else
#define HW_PRINTF(format_index)
#endif

#endif
