/* A set of CPU features under Linux's flag names. Zeroed means empty. */
#ifndef HW_DECODE_FEATURES_H
#define HW_DECODE_FEATURES_H

#include "base/text.h"

/* Each name is followed by a space. The longest real flags line has about 2,500 bytes. */
typedef struct {
    size_t size;
    char names[8192];
} hw_features;

/* Adds each word of `names` that fits. */
void hw_features_add(hw_features *features, hw_text names);
bool hw_features_has(const hw_features *features, const char *name);

#endif
