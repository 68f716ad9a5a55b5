#include "decode/process.h"

#define EXITING 0x4
#define FORKED_WITHOUT_EXEC 0x40
/* Times in ticks and sizes in pages are later multiplied by their units. */
#define MAX_UNITS (INT64_C(1) << 38)

/* The numbers that proc(5) gives to the fields of stat. */
enum {
    PARENT = 4,
    FLAGS = 9,
    MINOR_FAULTS = 10,
    MAJOR_FAULTS = 12,
    USER_TICKS = 14,
    SYSTEM_TICKS = 15,
    CHILD_USER_TICKS = 16,
    CHILD_SYSTEM_TICKS = 17,
    THREADS = 20,
    START_TICKS = 22,
    RESIDENT_PAGES = 24,
    EXIT_STATUS = 52
};

/* Consumes one word. It gives HW_UNKNOWN unless that is a number from 0 to `most`. */
static int64_t next_number(hw_text *rest, int64_t most) {
    hw_text word;
    uint64_t value;
    bool valid = hw_text_word(rest, &word) && hw_text_digits(&word, 10, &value) && word.size == 0;
    return valid && value <= (uint64_t)most ? (int64_t)value : HW_UNKNOWN;
}

/* A name may hold any byte, so it ends at the last closing parenthesis of the text. */
static bool split_name(hw_text *rest, hw_text *name) {
    hw_text pid;
    if (!hw_text_split(rest, '(', &pid))
        return false;
    size_t end = rest->size;
    while (end > 0 && rest->data[end - 1] != ')')
        end--;
    if (end == 0)
        return false;
    *name = (hw_text){rest->data, end - 1};
    *rest = (hw_text){rest->data + end, rest->size - end};
    return true;
}

bool hw_decode_stat(hw_text text, hw_process_stat *stat) {
    static const int needed[] = {PARENT,     FLAGS,        MINOR_FAULTS,     MAJOR_FAULTS,
                                 USER_TICKS, SYSTEM_TICKS, CHILD_USER_TICKS, CHILD_SYSTEM_TICKS,
                                 THREADS,    START_TICKS,  RESIDENT_PAGES};
    hw_text name, state;
    if (!split_name(&text, &name) || !hw_text_word(&text, &state) || state.data[0] < 'A' ||
        state.data[0] > 'z')
        return false;
    int64_t field[EXIT_STATUS + 1];
    field[EXIT_STATUS] = HW_UNKNOWN;
    for (int i = PARENT; i <= (state.data[0] == 'Z' ? EXIT_STATUS : RESIDENT_PAGES); i++)
        field[i] = next_number(&text, i <= MAJOR_FAULTS ? HW_MAX_COUNTER / 2 : MAX_UNITS);
    for (size_t i = 0; i < HW_COUNT(needed); i++)
        if (field[needed[i]] < 0)
            return false;
    *stat = (hw_process_stat){
        .state = state.data[0],
        .forked = field[FLAGS] & FORKED_WITHOUT_EXEC,
        .exiting = field[FLAGS] & EXITING,
        .parent = field[PARENT],
        .faults = field[MINOR_FAULTS] + field[MAJOR_FAULTS],
        .ticks = field[USER_TICKS] + field[SYSTEM_TICKS],
        .child_ticks = field[CHILD_USER_TICKS] + field[CHILD_SYSTEM_TICKS],
        .threads = field[THREADS],
        .start_ticks = field[START_TICKS],
        .resident_pages = field[RESIDENT_PAGES],
        .exit_status = field[EXIT_STATUS],
    };
    hw_text_copy(name, stat->name, sizeof stat->name);
    return true;
}

static bool set_both(int64_t first, int64_t second, int64_t *first_out, int64_t *second_out) {
    if (first < 0 || second < 0 || first > HW_MAX_COUNTER || second > HW_MAX_COUNTER)
        return false;
    *first_out = first;
    *second_out = second;
    return true;
}

bool hw_decode_statm(hw_text text, int64_t *anonymous_pages, int64_t *mapped_pages) {
    next_number(&text, MAX_UNITS);
    int64_t resident = next_number(&text, MAX_UNITS), mapped = next_number(&text, MAX_UNITS);
    return set_both(resident - mapped, mapped, anonymous_pages, mapped_pages);
}

bool hw_decode_schedstat(hw_text text, int64_t *run_ns, int64_t *wait_ns) {
    int64_t run = next_number(&text, HW_MAX_COUNTER);
    return set_both(run, next_number(&text, HW_MAX_COUNTER), run_ns, wait_ns);
}

bool hw_decode_io(hw_text text, int64_t *read_bytes, int64_t *written_bytes) {
    return set_both(hw_text_number(hw_text_field(text, "rchar", ':')),
                    hw_text_number(hw_text_field(text, "wchar", ':')), read_bytes, written_bytes);
}

bool hw_decode_smaps_rollup(hw_text text, int64_t *anonymous_bytes, int64_t *private_bytes) {
    int64_t anonymous = hw_text_size(hw_text_field(text, "Anonymous", ':'));
    /* Private_Dirty also counts shared memory that no other process has mapped yet. */
    int64_t dirty = hw_text_size(hw_text_field(text, "Private_Dirty", ':'));
    return set_both(anonymous, dirty < anonymous ? dirty : anonymous, anonymous_bytes,
                    private_bytes);
}

int64_t hw_environ_number(hw_text environment, const char *name) {
    for (hw_text entry; hw_text_split(&environment, '\0', &entry);)
        if (hw_text_skip(&entry, name) && hw_text_skip(&entry, "="))
            return next_number(&entry, INT32_MAX);
    return HW_UNKNOWN;
}

bool hw_waits_for_data(hw_text wchan) {
    static const char *const functions[] = {"nanosleep", "sk_wait_data", "wait_woken",
                                            "request_wait_answer"};
    for (size_t i = 0; i < HW_COUNT(functions); i++)
        if (hw_text_contains(wchan, functions[i]))
            return true;
    return false;
}
