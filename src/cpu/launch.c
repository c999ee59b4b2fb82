// Cuts a kernel's outer points into tasks for the thread pool. The machine code runs over a box, a begin and
// an end for each loop, which it reads from its frame. A scatter whose points may collide is cut only along a
// loop in which they cannot.
#include "cpu/launch.h"

#include <string.h>

// A task is worth waking a thread for from about this many instructions, each on one point.
enum { TASK_WORK = 1 << 17, TASKS_PER_THREAD = 8, POINTS_PER_LINE = 16 };

#define FRAME_LENGTH(work) (((work)->code->frame_bytes + sizeof(int64_t) - 1) / sizeof(int64_t))

static bool is_in_place(const fw_kernel *kernel, void *const *buffers) {
    for (uint32_t written = 0; written < kernel->buffers.count; written++) {
        for (uint32_t n = 0; kernel->buffers.at[written].is_written && n < kernel->buffers.count; n++) {
            if (n != written && buffers[n] == buffers[written]) {
                return true;
            }
        }
    }
    return false;
}

static fw_frame *start_frame(const fw_cpu_work *work, void *memory) {
    const fw_kernel *kernel = work->code->kernel;
    fw_frame *frame = memory;
    memset(frame->faults, 0, offsetof(fw_frame, end) - offsetof(fw_frame, faults));
    frame->is_in_place = is_in_place(kernel, work->launch->buffers);
    memcpy(frame->end, work->launch->extents, kernel->loop_count * sizeof(int64_t));
    memcpy(frame->arguments, (const void *)work->launch->buffers, kernel->buffers.count * sizeof(int64_t));
    memcpy(frame->arguments + kernel->buffers.count + work->code->staging.count, work->launch->sizes,
           kernel->size_count * sizeof(int64_t));
    return frame;
}

static void end_frame(fw_cpu_work *work, const fw_frame *frame) {
    for (int lane = 0; lane < FW_MOST_LANES; lane++) {
        if (frame->faults[lane]) {
            atomic_fetch_or(&work->faults, frame->faults[lane]);
        }
    }
}

static void run_box(const fw_cpu_kernel *code, fw_frame *frame) {
    if (code->staging.count) {
        fw_run_staged(code->kernel, &code->staging, frame, code->function, code->constants);
    } else {
        code->function(frame, code->constants);
    }
}

// Covers a range of points with boxes: each time, the largest one that starts at the first point left.
static void run_range(const fw_cpu_work *work, fw_frame *frame, int64_t point, int64_t end) {
    const int64_t *extents = work->launch->extents;
    while (point < end) {
        int64_t rest = point;
        int64_t covered = 1;
        bool is_whole = true;
        for (uint32_t loop = work->code->kernel->outer_count; loop-- > 0;) {
            int64_t begin = loop ? rest % extents[loop] : rest;
            int64_t count = is_whole ? FW_MIN(extents[loop] - begin, (end - point) / covered) : 1;
            count =
                work->code->takes_pairs && loop == work->code->kernel->vector_loop && begin % 2 ? 1 : count;
            frame->begin[loop] = begin;
            frame->end[loop] = begin + count;
            is_whole = is_whole && count == extents[loop];
            covered *= count;
            rest = loop ? rest / extents[loop] : 0;
        }
        run_box(work->code, frame);
        point += covered;
    }
}

void fw_cpu_run_points(fw_cpu_work *work, int64_t first, int64_t length, int64_t runs, int64_t distance) {
    _Alignas(FW_FRAME_ALIGNMENT) int64_t memory[FRAME_LENGTH(work)];
    fw_frame *frame = start_frame(work, memory);
    for (int64_t run = 0; run < runs; run++) {
        run_range(work, frame, first + run * distance, first + run * distance + length);
    }
    end_frame(work, frame);
}

// Tasks share out all the outer points, or else only the positions of one loop.
typedef struct {
    fw_cpu_work *work;
    uint32_t loop;
    int64_t total, share;
} division;

static void run_task(void *state, int64_t task, int worker) {
    (void)worker;
    const division *parts = state;
    fw_cpu_work *work = parts->work;
    int64_t first = task * parts->share;
    int64_t length = FW_MIN(parts->share, parts->total - first);
    if (parts->loop == FW_NONE) {
        fw_cpu_run_points(work, first, length, 1, 0);
        return;
    }
    _Alignas(FW_FRAME_ALIGNMENT) int64_t memory[FRAME_LENGTH(work)];
    fw_frame *frame = start_frame(work, memory);
    frame->begin[parts->loop] = first;
    frame->end[parts->loop] = first + length;
    run_box(work->code, frame);
    end_frame(work, frame);
}

void fw_cpu_run(fw_cpu_work *work, const fw_pool *pool) {
    const fw_kernel *kernel = work->code->kernel;
    const int64_t *extents = work->launch->extents;
    division parts = {work, FW_NONE, 1, 0};
    double effort = work->code->cost;
    bool collides = false;
    uint32_t safest = FW_NONE;
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        // The segments of a ragged kernel share its inner loop out among them.
        effort *= kernel->is_ragged && loop == 0 ? 1 : (double)extents[loop];
        parts.total *= loop < kernel->outer_count ? extents[loop] : 1;
        collides |= kernel->loops[loop].collides;
        if (loop < kernel->outer_count && !kernel->loops[loop].collides &&
            (safest == FW_NONE || extents[safest] < 16)) {
            safest = loop;
        }
    }
    int threads = pool ? pool->threads : 1;
    int64_t most = threads > 1 ? threads * TASKS_PER_THREAD : 1;
    bool cuts_vectors = kernel->vector_loop < kernel->outer_count;
    if (collides) {
        parts.loop = safest;
        parts.total = safest == FW_NONE ? parts.total : extents[safest];
        cuts_vectors = safest == kernel->vector_loop;
        most = safest == FW_NONE ? 1 : threads; // Each task walks all the indices.
    }
    int64_t tasks = (int64_t)FW_MAX(1, FW_MIN(effort / TASK_WORK, (double)most));
    int64_t multiple = cuts_vectors ? POINTS_PER_LINE : 1;
    parts.share = ((parts.total + tasks - 1) / tasks + multiple - 1) / multiple * multiple;
    fw_parallel_for(pool, (parts.total + parts.share - 1) / parts.share, run_task, &parts);
}
