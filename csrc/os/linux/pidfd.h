/* A descriptor that becomes readable when a process ends, from Linux 5.3. */
#ifndef HW_OS_LINUX_PIDFD_H
#define HW_OS_LINUX_PIDFD_H

/* Returns the descriptor, or -1 with errno set. */
int hw_open_pidfd(int pid);

#endif
