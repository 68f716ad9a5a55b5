/* Checks the AMX kernels on an emulated CPU with no OS, for scripts/amx_check.sh. Linux cannot run
 * there with AMX, because it needs a feature (XFD) that Bochs lacks. */
#include <stdarg.h>

#include "../multiplier_checks.h"

/* Bochs copies what is written to this port to its standard output. */
static void put(char letter) {
    __asm__ volatile("outb %0, $0xe9" : : "a"(letter));
}

static void put_number(int number) {
    int unit = 1;
    while (number / unit >= 10)
        unit *= 10;
    for (; unit > 0; unit /= 10)
        put((char)('0' + number / unit % 10));
}

/* These stand in for the C library, whose headers give the parameters reserved names. This printf
 * knows only %s and %d. */
/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
int printf(const char *format, ...) {
    va_list values;
    va_start(values, format);
    for (; *format; format++) {
        if (*format != '%')
            put(*format);
        else if (*++format == 'd')
            put_number(va_arg(values, int));
        else
            for (const char *text = va_arg(values, const char *); *text; text++)
                put(*text);
    }
    va_end(values);
    return 0;
}

void *memcpy(void *to, const void *from, size_t size) {
    for (size_t i = 0; i < size; i++)
        ((char *)to)[i] = ((const char *)from)[i];
    return to;
}

void *memset(void *to, int byte, size_t size) {
    for (size_t i = 0; i < size; i++)
        ((char *)to)[i] = (char)byte;
    return to;
}

int memcmp(const void *first, const void *second, size_t size) {
    const unsigned char *a = first, *b = second;
    for (size_t i = 0; i < size; i++) {
        if (a[i] != b[i])
            return a[i] - b[i];
    }
    return 0;
}

int strcmp(const char *a, const char *b) {
    while (*a && *a == *b)
        a++, b++;
    return (unsigned char)*a - (unsigned char)*b;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

int main(void) {
    check_kernel(&(hw_multiplier){"AMX", HW_BFLOAT16, NULL, &hw_multiply_amx_bf16, NULL});
    check_kernel(&(hw_multiplier){"AMX", HW_INT8, NULL, &hw_multiply_amx_int8, NULL});
    return check_result();
}
