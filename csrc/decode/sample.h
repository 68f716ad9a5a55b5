/* The fields of a sample of a running job. hwcfg._watch.sample explains each, in the same order. */
#ifndef HW_DECODE_SAMPLE_H
#define HW_DECODE_SAMPLE_H

#include "base/status.h"

/* clang-format off */
#define HW_SYSTEM_FIELDS(X)                                                                        \
    X(cpu_ms) X(wait_ms) X(cpus) X(quota_millicpus) X(periods) X(throttled_periods)                \
    X(throttled_ms) X(job_bytes) X(mapped_bytes) X(group_bytes) X(group_limit) X(group_level)      \
    X(host_bytes) X(host_limit) X(shared_bytes) X(group_oom_kills) X(host_oom_kills)               \
    X(limit_hits) X(hit_limit) X(hit_level) X(cpu_pressure_ms) X(memory_pressure_ms)               \
    X(io_pressure_ms) X(read_bytes) X(written_bytes) X(open_files_percent)

#define HW_PROCESS_FIELDS(X)                                                                       \
    X(id) X(state) X(cpu_ms) X(wait_ms) X(main_thread_ms) X(disk_wait_ms) X(other_wait_ms)         \
    X(anonymous_kib) X(own_kib) X(copied_kib) X(faults) X(read_bytes) X(written_bytes)             \
    X(open_files) X(open_files_limit)
/* clang-format on */

#define HW_SAMPLE_FIELD(name) int64_t name;
typedef struct {
    HW_SYSTEM_FIELDS(HW_SAMPLE_FIELD)
} hw_system_sample;

typedef struct {
    HW_PROCESS_FIELDS(HW_SAMPLE_FIELD)
} hw_process_sample;
#undef HW_SAMPLE_FIELD

#endif
