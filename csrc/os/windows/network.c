#include "os/network.h"

/* The interfaces are needed only to check NCCL's settings, and torch on Windows has no NCCL. */
bool hw_os_interfaces(hw_interface_visitor *visit, void *context) {
    (void)visit;
    (void)context;
    return false;
}
