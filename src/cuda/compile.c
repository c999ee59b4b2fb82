// A batch is compiled in three steps. The sources that have no module yet are listed. Each is read from the
// cubin cache or compiled by NVRTC, on several threads. The calling thread then loads the modules, keeps them
// in a hash table by their source, and looks up each function.
#include "cuda/compile.h"

#include "base/map.h"
#include "base/os.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1024, MAX_THREADS = 16 };

typedef struct module {
    struct module *next;
    fw_cu_module handle;
    char source[];
} module;

struct fw_cuda_compiler {
    const fw_cuda_device *device;
    fw_nvrtc nvrtc;
    fw_disk_cache cache;
    fw_mutex lock; // Held for a whole batch, which has every core anyway. Nothing unwinds under it.
    module *buckets[BUCKETS];
    char cache_directory[];
};

fw_cuda_compiler *fw_cuda_compiler_new(const fw_cuda_device *device, const fw_cuda_options *options,
                                       fw_error *error) {
    size_t length = options->cache_directory ? strlen(options->cache_directory) : 0;
    fw_cuda_compiler *compiler = calloc(1, sizeof *compiler + length + 1);
    if (!compiler) {
        fw_error_set(error, FW_ERROR_MEMORY, "out of memory while opening NVRTC");
        return NULL;
    }
    if (!fw_nvrtc_open(&compiler->nvrtc, device, options->nvrtc_path, error)) {
        free(compiler);
        return NULL;
    }
    if (length) {
        compiler->cache = (fw_disk_cache){
            .directory = memcpy(compiler->cache_directory, options->cache_directory, length),
            .bound = options->cache_bytes ? options->cache_bytes : FW_DISK_CACHE_BYTES,
            .identity = compiler->nvrtc.identity,
        };
    }
    compiler->device = device;
    compiler->lock = (fw_mutex)FW_MUTEX_INITIALIZER;
    return compiler;
}

void fw_cuda_compiler_free(fw_cuda_compiler *compiler) {
    if (!compiler) {
        return;
    }
    fw_cuda_caller caller;
    bool has_entered = fw_cuda_enter(compiler->device, &caller, &(fw_error){0});
    for (size_t n = 0; n < BUCKETS; n++) {
        while (compiler->buckets[n]) {
            module *first = compiler->buckets[n];
            compiler->buckets[n] = first->next;
            if (has_entered) {
                compiler->device->driver.cuModuleUnload(first->handle);
            }
            free(first);
        }
    }
    if (has_entered) {
        fw_cuda_leave(compiler->device, caller);
    }
    free(compiler);
}

const fw_disk_cache *fw_cuda_cache_of(const fw_cuda_compiler *compiler) {
    return &compiler->cache;
}

fw_cuda_function *fw_cuda_submit(fw_cuda_batch *batch, const char *source, const char *name) {
    fw_cuda_function *function = FW_NEW(batch->context, fw_cuda_function, 1);
    *function = (fw_cuda_function){.source = source, .name = name};
    FW_PUSH(batch->context, batch->functions, function);
    return function;
}

// The link that holds a source's module, or that is to hold it.
static module **find_module(fw_cuda_compiler *compiler, const char *source) {
    module **link = &compiler->buckets[fw_hash(source, strlen(source)) % BUCKETS];
    while (*link && strcmp((*link)->source, source) != 0) {
        link = &(*link)->next;
    }
    return link;
}

// A source that has no module yet.
typedef struct {
    const char *source;
    fw_cubin cubin;
    bool was_cached;
    fw_error error;
} job;

typedef struct {
    fw_cuda_compiler *compiler;
    job *jobs;
    uint32_t count, cache_hits;
} job_list;

static void list_jobs(job_list *list, const fw_cuda_batch *batch) {
    for (uint32_t n = 0; n < batch->functions.count; n++) {
        const char *source = batch->functions.at[n]->source;
        bool is_known = *find_module(list->compiler, source);
        for (uint32_t earlier = 0; earlier < list->count && !is_known; earlier++) {
            is_known = strcmp(list->jobs[earlier].source, source) == 0;
        }
        if (!is_known) {
            list->jobs[list->count++].source = source;
        }
    }
}

static void run_job(void *state, int64_t task, int worker) {
    (void)worker;
    const job_list *list = state;
    const fw_disk_cache *cache = &list->compiler->cache;
    job *work = &list->jobs[task];
    work->was_cached = cache->directory && fw_disk_cache_read(cache, work->source, &work->cubin);
    if (!work->was_cached &&
        fw_nvrtc_compile(&list->compiler->nvrtc, work->source, &work->cubin, &work->error) &&
        cache->directory) {
        fw_disk_cache_write(cache, work->source, work->cubin);
    }
}

static void run_jobs(job_list *list) {
    int threads = list->count > 1 ? fw_usable_cpus() : 1;
    fw_pool pool = fw_spawning_pool(FW_MIN(threads, MAX_THREADS));
    fw_parallel_for(&pool, list->count, run_job, list);
    for (uint32_t n = 0; n < list->count; n++) {
        list->cache_hits += list->jobs[n].was_cached;
    }
    if (list->compiler->cache.directory && list->cache_hits < list->count) {
        fw_disk_cache_trim(&list->compiler->cache);
    }
}

static void add_module(fw_cuda_compiler *compiler, const job *done, fw_error *error) {
    const fw_cuda_device *device = compiler->device;
    size_t bytes = strlen(done->source) + 1;
    module *added = done->error.status ? NULL : calloc(1, sizeof *added + bytes);
    if (done->error.status) {
        fw_error_set(error, done->error.status, "%s", done->error.message);
    } else if (!added) {
        fw_error_set(error, FW_ERROR_MEMORY, "out of memory while loading a kernel");
    } else if (device->is_offline ||
               fw_cuda_succeeded(device, device->driver.cuModuleLoadData(&added->handle, done->cubin.at),
                                 "load a kernel", error)) {
        memcpy(added->source, done->source, bytes);
        *find_module(compiler, done->source) = added;
    } else {
        free(added);
    }
}

static bool resolve(fw_cuda_compiler *compiler, fw_cuda_function *function, fw_error *error) {
    const fw_cuda_device *device = compiler->device;
    const module *loaded = *find_module(compiler, function->source);
    if (!loaded || device->is_offline) {
        return loaded;
    }
    fw_cu_function handle = NULL;
    fw_cu_enum result = device->driver.cuModuleGetFunction(&handle, loaded->handle, function->name);
    if (!result && function->shared_bytes) {
        result = device->driver.cuFuncSetAttribute(handle, FW_CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                                   function->shared_bytes);
    }
    function->handle = result ? NULL : handle;
    return fw_cuda_succeeded(device, result, "prepare a kernel", error);
}

// Whether it has every function that is not optional.
static bool load(const job_list *list, fw_cuda_batch *batch) {
    const fw_cuda_device *device = list->compiler->device;
    fw_cuda_caller caller = {0};
    if (!device->is_offline && !fw_cuda_enter(device, &caller, &batch->failure)) {
        return false;
    }
    for (uint32_t n = 0; n < list->count; n++) {
        add_module(list->compiler, &list->jobs[n], &batch->failure);
    }
    bool is_whole = true;
    for (uint32_t n = 0; n < batch->functions.count; n++) {
        fw_cuda_function *function = batch->functions.at[n];
        is_whole &= resolve(list->compiler, function, &batch->failure) || function->is_optional;
    }
    if (!device->is_offline) {
        fw_cuda_leave(device, caller);
    }
    return is_whole;
}

uint32_t fw_cuda_compile(fw_cuda_compiler *compiler, fw_cuda_batch *batch) {
    job_list list = {.compiler = compiler, .jobs = FW_NEW(batch->context, job, batch->functions.count)};
    fw_mutex_lock(&compiler->lock);
    list_jobs(&list, batch);
    run_jobs(&list);
    bool is_whole = load(&list, batch);
    fw_mutex_unlock(&compiler->lock);
    for (uint32_t n = 0; n < list.count; n++) {
        free(list.jobs[n].cubin.at);
    }
    bool lacks_memory = batch->failure.status == FW_ERROR_MEMORY;
    if (!is_whole || lacks_memory) {
        fw_fail(batch->context, lacks_memory ? FW_ERROR_MEMORY : FW_ERROR_UNAVAILABLE, "%s",
                batch->failure.message);
    }
    return list.cache_hits;
}

typedef struct {
    fw_cuda_late_work *work;
    void *state;
    fw_cuda_batch batch;
    bool is_done;
} late_compilation;

static void work_late(void *state) {
    late_compilation *late = state;
    late->is_done = late->work(&late->batch, late->state);
}

bool fw_cuda_compile_late(fw_cuda_late_work *work, void *state, fw_error *error) {
    late_compilation late = {work, state, {.context = fw_context_new()}, false};
    if (!late.batch.context) {
        return fw_error_set(error, FW_ERROR_MEMORY, "out of memory while compiling a kernel");
    }
    if (!fw_guard(late.batch.context, work_late, &late)) {
        *error = *fw_context_error(late.batch.context);
    }
    fw_context_free(late.batch.context);
    return late.is_done;
}

typedef struct {
    fw_cuda_compiler *compiler;
    fw_cuda_function function;
} lone_function;

static bool compile_alone(fw_cuda_batch *batch, void *state) {
    lone_function *lone = state;
    FW_PUSH(batch->context, batch->functions, &lone->function);
    fw_cuda_compile(lone->compiler, batch);
    return true;
}

fw_cu_function fw_cuda_compile_one(fw_cuda_compiler *compiler, const char *source, const char *name) {
    lone_function lone = {compiler, {.source = source, .name = name}};
    fw_cuda_compile_late(compile_alone, &lone, &(fw_error){0});
    return lone.function.handle;
}
