/* The C tests' framework. Call CHECK for each condition, and end with `return check_result();`. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>

static int checks_made, checks_failed;

static inline void check(int passed, const char *condition, const char *file, int line) {
    checks_made++;
    if (!passed) {
        checks_failed++;
        printf("%s:%d: false: %s\n", file, line, condition);
    }
}

#define CHECK(condition) check((condition) != 0, #condition, __FILE__, __LINE__)

static inline int check_result(void) {
    printf("%d of %d checks hold\n", checks_made - checks_failed, checks_made);
    return checks_failed > 0 || checks_made == 0;
}

#endif
