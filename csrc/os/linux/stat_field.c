#define _GNU_SOURCE
#include "os/linux/stat_field.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

bool hw_stat_field(int pid, int number, char *field, size_t capacity) {
    char path[32] = "/proc/self/stat", line[2048];
    if (pid != 0)
        snprintf(path, sizeof path, "/proc/%d/stat", pid);
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    ssize_t size = read(file, line, sizeof line - 1);
    close(file);
    if (size <= 0)
        return false;
    line[size] = '\0';
    /* The second field is the name in parentheses, and may itself hold spaces and parentheses. */
    const char *space = strrchr(line, ')');
    for (int passed = 2; space && passed < number; passed++)
        space = strchr(space + 1, ' ');
    if (!space)
        return false;
    snprintf(field, capacity, "%.*s", (int)strcspn(space + 1, " \n"), space + 1);
    return true;
}
