/* Changes what ps and pkill see of this process. */
#define _GNU_SOURCE
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>

#include "os/linux/stat_field.h"
#include "os/supervisor.h"

#define ARGUMENTS_START_FIELD 48
#define ARGUMENTS_END_FIELD 49

static uintptr_t address_in(int field_number) {
    char field[24];
    return hw_stat_field(0, field_number, field, sizeof field) ? strtoull(field, NULL, 10) : 0;
}

void hw_process_set_title(const char *title) {
    prctl(PR_SET_NAME, title, 0, 0, 0);
    uintptr_t start = address_in(ARGUMENTS_START_FIELD), end = address_in(ARGUMENTS_END_FIELD);
    if (start == 0 || end <= start)
        return;
    char *area = (char *)start;
    size_t size = end - start;
    memset(area, 0, size);
    snprintf(area, size, "%s", title);
    /* If the last byte is not zero, the kernel shows the title alone, without the padding. */
    if (strlen(title) + 1 < size)
        area[size - 1] = ' ';
}
