/* Includes windows.h, and converts between UTF-8 and Windows's UTF-16. */
#ifndef HW_OS_WINDOWS_WIN32_H
#define HW_OS_WINDOWS_WIN32_H

#define WIN32_LEAN_AND_MEAN
#ifndef _WIN32_WINNT
#define _WIN32_WINNT 0x0A00
#endif
#include <windows.h>

#include <stdbool.h>

/* Both return false if the text does not fit. */

static inline bool hw_widen(const char *text, wchar_t *out, size_t capacity) {
    return MultiByteToWideChar(CP_UTF8, 0, text, -1, out, (int)capacity) > 0;
}

static inline bool hw_narrow(const wchar_t *text, char *out, size_t capacity) {
    return WideCharToMultiByte(CP_UTF8, 0, text, -1, out, (int)capacity, NULL, NULL) > 0;
}

#endif
