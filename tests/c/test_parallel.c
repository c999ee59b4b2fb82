#include "check.h"

#include "base/cpus.h"
#include "base/file.h"
#include "base/parallel.h"
#include "base/text.h"

#include <ftw.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

typedef struct {
    atomic_int runs;
    int worker;
} record;

static void note_run(void *state, int64_t task, int worker) {
    record *records = state;
    if (atomic_fetch_add(&records[task].runs, 1) == 0) {
        records[task].worker = worker;
    }
}

static void check_each_task_runs_once(fw_context *context, const fw_pool *pool, int64_t count) {
    record *records = FW_NEW(context, record, (size_t)count + 1);
    fw_parallel_for(pool, count, note_run, records);
    for (int64_t task = 0; task <= count; task++) {
        CHECK_THAT(records[task].runs == (task < count), "task %d of %d ran %d times on %d threads",
                   (int)task, (int)count, (int)records[task].runs, pool->threads);
        CHECK(records[task].worker < pool->threads);
    }
}

static void random_threads_run_each_task_once(fw_context *context, uint64_t seed) {
    fw_pool pool = fw_spawning_pool((int)random_between(&seed, 1, 40));
    check_each_task_runs_once(context, &pool, random_between(&seed, 0, 200));
}

TEST(each_task_runs_once) {
    for_each_seed(100, random_threads_run_each_task_once);
}

static void run_last_worker_alone(const fw_pool *pool, int workers, void (*work)(void *state, int worker),
                                  void *state) {
    (void)pool;
    work(state, workers - 1);
}

TEST(a_worker_does_the_tasks_of_those_that_are_late) {
    for (int threads = 2; threads <= 70; threads++) {
        fw_pool pool = {.threads = threads, .fork = run_last_worker_alone};
        check_each_task_runs_once(context, &pool, 67);
    }
}

static void write_file(fw_context *context, const char *root, const char *name, const char *text) {
    char *path = (char *)fw_format(context, "%s/%s", root, name);
    for (char *slash = strchr(path + 1, '/'); slash; slash = strchr(slash + 1, '/')) {
        mkdir(fw_format(context, "%.*s", (int)(slash - path), path), 0700);
    }
    fw_replace_file(context, path, &(fw_bytes){(const uint8_t *)text, strlen(text)}, 1);
}

static int remove_entry(const char *path, const struct stat *status, int kind, struct FTW *place) {
    (void)status, (void)kind, (void)place;
    return remove(path);
}

TEST(a_quota_of_time_limits_the_usable_cpus) {
    char root[] = "/tmp/fatwood-groups-XXXXXX";
    CHECK(mkdtemp(root));
    int all = fw_usable_cpus(root);
    write_file(context, root, "proc/self/cgroup", "0::/pod/job\n");
    write_file(context, root, "sys/fs/cgroup/pod/job/cpu.max", "max 100000\n");
    CHECK(fw_usable_cpus(root) == all);
    write_file(context, root, "sys/fs/cgroup/pod/job/cpu.max", "150000 100000\n");
    CHECK(fw_usable_cpus(root) == FW_MIN(all, 2));
    write_file(context, root, "sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
    CHECK(fw_usable_cpus(root) == 1);

    write_file(context, root, "proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/absent\n");
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
    CHECK(fw_usable_cpus(root) == all);
    write_file(context, root, "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
    CHECK(fw_usable_cpus(root) == 1);
    nftw(root, remove_entry, 8, FTW_DEPTH);
}
