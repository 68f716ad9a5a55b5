/* Finds the NUMA nodes that MemTotal includes but that this process cannot use as RAM. */
#ifndef HW_DECODE_NODE_MEMORY_H
#define HW_DECODE_NODE_MEMORY_H

#include "base/root.h"

/* Totals over a set of nodes. `spare` is the bytes that are free or used as cache, and `huge_pages`
 * counts the reserved pages of the default size. */
typedef struct {
    int64_t total, spare, huge_pages;
} hw_node_sums;

typedef struct {
    /* The memory of GPUs that are coherent with the CPUs, as on GH200, GB200 and POWER9. */
    hw_node_sums cards;
    /* The other nodes, split by whether the process's cpuset lets it allocate there. */
    hw_node_sums forbidden, allowed;
    /* NVIDIA's driver was not asked, so every node without CPUs is counted in `cards`. */
    bool needs_driver;
} hw_node_memory;

/* The result is all zero if every node is allowed and none is a GPU's memory. NVIDIA's driver's
 * files are read only if `ask_driver` is true, because reading them blocks when the driver
 * hangs. */
hw_node_memory hw_linux_node_memory(hw_root *root, bool ask_driver);

#endif
