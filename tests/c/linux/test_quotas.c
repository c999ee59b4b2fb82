#include "base/os.h"
#include "base/os/linux.h"
#include "base/text.h"
#include "check.h"
#include "system.h"

#include <string.h>

static void write_file(fw_context *context, const char *root, const char *name, const char *text) {
    fw_write_private_file(fw_format(context, "%s/%s", root, name),
                          &(fw_bytes){(const uint8_t *)text, strlen(text)}, 1);
}

TEST(a_quota_of_time_limits_the_usable_cpus) {
    const char *root = temporary_folder(context);
    int all = fw_usable_cpus_under(root);
    write_file(context, root, "proc/self/cgroup", "0::/pod/job\n");
    write_file(context, root, "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    CHECK(fw_usable_cpus_under(root) == all);
    write_file(context, root, "sys/fs/cgroup/pod/job/cpu.max", "150000 100000\n");
    CHECK(fw_usable_cpus_under(root) == FW_MIN(all, 2));
    write_file(context, root, "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
    CHECK(fw_usable_cpus_under(root) == 1);

    write_file(context, root, "proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/absent\n");
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CHECK(fw_usable_cpus_under(root) == all);
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    CHECK(fw_usable_cpus_under(root) == 1);
}
