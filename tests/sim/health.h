/* Each simulated card's health, as tests/support/health.py describes it in the environment. */
#ifndef SIM_HEALTH_H
#define SIM_HEALTH_H

#include <stdbool.h>

#include "sim/devices.h"

/* Returns SIM_HEALTH, or what the file SIM_HEALTH_FILE holds now. A test replaces that file to
 * change the cards while a program runs. The text is valid until this thread's next call. */
static inline const char *sim_health_table(void) {
    static _Thread_local char text[16384];
    const char *path = getenv("SIM_HEALTH_FILE");
    int file = path ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (file < 0)
        return getenv("SIM_HEALTH");
    ssize_t size = read(file, text, sizeof text - 1);
    close(file);
    text[size > 0 ? size : 0] = '\0';
    return text;
}

/* Returns the text of a card's health value, or NULL if the card does not have that value.
 * SIM_HEALTH contains "UUID name=value name=value ;" for each card. A value "before>after" changes
 * once any process has used a card. */
static inline const char *sim_health_text(const char *uuid, const char *name) {
    const char *table = sim_health_table(), *card = table ? strstr(table, uuid) : NULL;
    char key[64];
    snprintf(key, sizeof key, " %s=", name);
    const char *fact = card ? strstr(card, key) : NULL;
    if (!fact || fact > strchr(card, ';'))
        return NULL;
    const char *value = fact + strlen(key), *later = strpbrk(value, "> ");
    const char *marker = getenv("SIM_USED");
    return later && *later == '>' && marker && access(marker, F_OK) == 0 ? later + 1 : value;
}

/* Stores a health value in `number` and returns 0. Returns N instead if the value is "!N", and
 * `absent` if the card does not have it. The value "crash" crashes the caller, and "hang" blocks it
 * until the value changes. */
static inline int sim_health(const char *uuid, const char *name, int absent, long long *number) {
    const char *text = sim_health_text(uuid, name);
    for (; text && strncmp(text, "hang", 4) == 0; text = sim_health_text(uuid, name))
        usleep(20000);
    if (!text)
        return absent;
    if (strncmp(text, "crash", 5) == 0)
        raise(SIGKILL);
    *number = strtoll(text + (*text == '!'), NULL, 10);
    return *text == '!' ? (int)*number : 0;
}

#endif
