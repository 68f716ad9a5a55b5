/* The ports of InfiniBand, RoCE and EFA adapters, from sys/class/infiniband. */
#ifndef HW_DECODE_RDMA_H
#define HW_DECODE_RDMA_H

#include "base/root.h"

/* The limit on ports, including virtual functions. Any more are left out. */
#define HW_MAX_RDMA_PORTS 2048

/* X(folder, file). Reading these does not clear them. */
#define HW_RDMA_COUNTERS(X)                                                                        \
    X(counters, link_downed)                                                                       \
    X(counters, local_link_integrity_errors)                                                       \
    X(counters, excessive_buffer_overrun_errors)                                                   \
    X(counters, symbol_error)                                                                      \
    X(counters, link_error_recovery)                                                               \
    X(hw_counters, rnr_nak_retry_err)

/* Unknown text is empty, and unknown numbers are HW_UNKNOWN. */
typedef struct {
    char adapter[64], model[32], board[48];
    char state[16], physical_state[32], link_layer[16];
    int64_t port, rate_mbps;
    bool virtual_function;
    /* The N of the adapter's file in /dev/infiniband, uverbsN. */
    int64_t device_number;
    /* Whether that file is there: true, false or HW_UNKNOWN. */
    int64_t can_open;
#define HW_RDMA_FIELD(folder, file) int64_t file;
    HW_RDMA_COUNTERS(HW_RDMA_FIELD)
#undef HW_RDMA_FIELD
} hw_rdma_port;

typedef struct {
    int count;
    hw_rdma_port at[HW_MAX_RDMA_PORTS];
} hw_rdma_ports;

/* Lists every port, in no particular order. */
void hw_decode_rdma_ports(hw_root *root, hw_rdma_ports *ports);

#endif
