#include "decode/gpu_mask.h"

#define MAX_ITEMS 1024

static int upper(char c) {
    return c >= 'a' && c <= 'z' ? c - 'a' + 'A' : c;
}

static bool starts_with(hw_text text, hw_text prefix, bool any_case) {
    if (prefix.size > text.size)
        return false;
    for (size_t i = 0; i < prefix.size; i++)
        if (any_case ? upper(text.data[i]) != upper(prefix.data[i])
                     : text.data[i] != prefix.data[i])
            return false;
    return true;
}

/* The position of the only GPU whose UUID starts with `prefix`, or -1 if none or several do. */
static int find_uuid(hw_text prefix, const hw_text *uuids, int count, bool any_case) {
    int found = -1;
    for (int i = 0; i < count; i++) {
        if (!starts_with(uuids[i], prefix, any_case))
            continue;
        if (found >= 0)
            return -1;
        found = i;
    }
    return found;
}

static bool is_chosen(const hw_gpu_choice *choice, int64_t position) {
    for (int i = 0; i < choice->count; i++)
        if (choice->at[i] == position)
            return true;
    return false;
}

/* Extracts an item's leading digits without leading zeros. Returns false if it has none or is
 * negative. The digits stay text so that duplicates are detected in numbers of any length. */
static bool leading_number(hw_text item, hw_text *digits) {
    item = hw_text_trim(item);
    bool negative = hw_text_skip(&item, "-");
    if (!negative)
        hw_text_skip(&item, "+");
    size_t size = 0;
    while (size < item.size && item.data[size] >= '0' && item.data[size] <= '9')
        size++;
    *digits = (hw_text){item.data, size};
    while (digits->size > 1 && digits->data[0] == '0')
        hw_text_skip(digits, "0");
    return size > 0 && (!negative || hw_text_equals(*digits, "0"));
}

/* Stores the items before the first malformed one and returns their count, or 0 if any repeats. */
static int split_items(hw_text mask, const char *prefix, hw_text *items) {
    int count = 0;
    for (hw_text item; count < MAX_ITEMS && hw_text_split(&mask, ',', &item);) {
        if (prefix ? !starts_with(item, hw_text_of(prefix), false) : !leading_number(item, &item))
            break;
        for (int i = 0; i < count; i++)
            if (items[i].size == item.size && starts_with(items[i], item, false))
                return 0;
        items[count++] = item;
    }
    return count;
}

void hw_decode_cuda_mask(hw_text mask, const hw_text *uuids, int count, hw_gpu_choice *choice) {
    const char *prefix = NULL;
    if (starts_with(mask, hw_text_of("GPU-"), false))
        prefix = "GPU-";
    else if (starts_with(mask, hw_text_of("MIG-"), false))
        prefix = "MIG-";

    hw_text items[MAX_ITEMS];
    int item_count = split_items(mask, prefix, items);
    choice->count = 0;
    for (int i = 0; i < item_count; i++) {
        int64_t position =
            prefix ? find_uuid(items[i], uuids, count, false) : hw_text_number(items[i]);
        if (position < 0 || position >= count)
            return;
        if (is_chosen(choice, position)) {
            choice->count = 0;
            return;
        }
        choice->at[choice->count++] = (int)position;
    }
}

void hw_decode_rocr_mask(hw_text mask, const hw_text *uuids, int count, hw_gpu_choice *choice) {
    choice->count = 0;
    for (hw_text item; hw_text_split(&mask, ',', &item);) {
        item = hw_text_trim(item);
        bool named = item.size > 4 && upper(item.data[0]) == 'G';
        int64_t position = named ? find_uuid(item, uuids, count, true) : hw_text_number(item);
        if (position < 0 || position >= count || is_chosen(choice, position))
            return;
        choice->at[choice->count++] = (int)position;
    }
}
