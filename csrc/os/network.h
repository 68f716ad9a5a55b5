/* The network interfaces that a job can use. */
#ifndef HW_OS_NETWORK_H
#define HW_OS_NETWORK_H

#include <stdbool.h>

/* `ip_version` is 4 or 6. */
typedef void hw_interface_visitor(void *context, const char *name, int ip_version);

/* Visits the IP addresses that NCCL chooses from: all except ::1 on the interfaces that are up and
 * have a carrier. Returns false if they cannot be listed. */
bool hw_os_interfaces(hw_interface_visitor *visit, void *context);

#endif
