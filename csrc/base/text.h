/* Bounded views of text. Nothing here needs a terminator, allocates or depends on the locale. */
#ifndef HW_BASE_TEXT_H
#define HW_BASE_TEXT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* `data` is NULL for text that is absent, which every function treats as empty. */
typedef struct {
    const char *data;
    size_t size;
} hw_text;

#define HW_NO_TEXT ((hw_text){NULL, 0})
#define HW_BYTE_ORDER_MARK "\xEF\xBB\xBF"

hw_text hw_text_of(const char *string);
hw_text hw_text_trim(hw_text text);
bool hw_text_equals(hw_text text, const char *string);
bool hw_text_equals_any_case(hw_text text, const char *string);
bool hw_text_contains(hw_text text, const char *string);
/* Whether `item` is one of the trimmed pieces of `list`. */
bool hw_text_has_item(hw_text list, char separator, const char *item);
/* Copies the text and adds a NUL. Returns false if it was truncated. */
bool hw_text_copy(hw_text text, char *out, size_t capacity);

/* Each of these consumes from the front of `rest` on success. */
bool hw_text_skip(hw_text *rest, const char *prefix);
bool hw_text_split(hw_text *rest, char separator, hw_text *piece);
bool hw_text_word(hw_text *rest, hw_text *word);
/* Parses leading digits in base 10 or 16. Returns false if there are none or they overflow. */
bool hw_text_digits(hw_text *rest, unsigned base, uint64_t *value);

/* Parses the whole trimmed text as a decimal or 0x number up to INT64_MAX; else HW_UNKNOWN. */
int64_t hw_text_number(hw_text text);
/* Converts "32K" or "16 kB" to bytes, in powers of 1024. HW_UNKNOWN if there is no unit. */
int64_t hw_text_size(hw_text text);
/* The trimmed value of the first "key: value" (or, given ' ', "key value") line. */
hw_text hw_text_field(hw_text lines, const char *key, char separator);

#endif
