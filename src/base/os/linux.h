// What only the tests of Linux call.
#ifndef FW_BASE_OS_LINUX_H
#define FW_BASE_OS_LINUX_H

// `fw_usable_cpus`, with `root` before each path of /proc and /sys.
int fw_usable_cpus_under(const char *root);

#endif
