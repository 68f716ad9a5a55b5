/* Each simulated card's health, as tests/support/health.py describes it in the environment. */
#ifndef SIM_HEALTH_H
#define SIM_HEALTH_H

#include <stdbool.h>

#include "sim/devices.h"

/* Returns the text of a card's health value, or NULL if the card does not have that value.
 * SIM_HEALTH contains "UUID name=value name=value ;" for each card. A value "before>after" changes
 * once any process has used a card. */
static inline const char *sim_health_text(const char *uuid, const char *name) {
    const char *table = getenv("SIM_HEALTH"), *card = table ? strstr(table, uuid) : NULL;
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
 * `absent` if the card does not have it. The values "hang" and "crash" hang or crash the caller. */
static inline int sim_health(const char *uuid, const char *name, int absent, long long *number) {
    const char *text = sim_health_text(uuid, name);
    if (!text)
        return absent;
    if (strncmp(text, "crash", 5) == 0)
        raise(SIGKILL);
    while (strncmp(text, "hang", 4) == 0)
        pause();
    *number = strtoll(text + (*text == '!'), NULL, 10);
    return *text == '!' ? (int)*number : 0;
}

#endif
