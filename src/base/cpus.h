// How many threads the process can keep busy.
#ifndef FW_BASE_CPUS_H
#define FW_BASE_CPUS_H

// The CPUs that it may run on, or fewer if a control group, such as a container's, has a quota of time.
// `root` comes before each path of /proc and /sys, and is "" but in tests.
int fw_usable_cpus(const char *root);

#endif
