// Runs a convolution in a half type as the tiled matmul, with convolve.cu as its loader.
//
// No library stands behind it. A launch that its kernel refuses gets a general one, which is compiled only
// then, and is followed by the epilogue's kernel.
#include "graph/routines/convolve.h"

#include "cuda/mapping.h"
#include "cuda/routines/convolve.h"
#include "cuda/routines/kernels.h"
#include "cuda/routines/tiled.h"
#include "cuda/tensor_cores.h"
#include "cuda/tuning.h"

#include <stdatomic.h>

enum { LINE = 64, CHUNK = 8 }; // In elements.
enum { TUNED_TILINGS = 4, MOST_PIXELS = 1 << 29, FEWEST_FILTERS = 32 };
enum { MOST_VARYING_PIXELS = 1024, DEEPEST_FOR_WARPS = 2048 }; // As for a matmul, in groups.c.
enum { RESULT, IMAGE, WEIGHTS, BIAS };

typedef struct {
    fw_routine product; // The same work as a matmul.
    fw_tiling tiling;
    const fw_tiled *tiled;
    bool uses_wgmma, is_general;
} way;

// From the way that the estimate prefers.
typedef struct {
    way ways[TUNED_TILINGS];
    int count;
    atomic_int chosen; // Or -1, until they have been timed.
    const char *tuning_name;
} convolution;

static int64_t whole_lines(int64_t channels) {
    return (channels + LINE - 1) / LINE * LINE;
}

// Whether TMA can gather these windows, from any image that they fit.
static bool is_within_reach(const int64_t *window, const int64_t *taps) {
    bool fits = true;
    for (int dim = 0; dim < 2; dim++, window++) {
        int64_t reach = (taps[dim] - 1) * window[FW_WINDOW_DILATION] + window[FW_WINDOW_STRIDE];
        fits = fits && window[FW_WINDOW_STRIDE] <= FW_LONGEST_WINDOW_STRIDE &&
               FW_MAX(reach, window[FW_WINDOW_PADDING]) <= FW_FARTHEST_WINDOW;
    }
    return fits;
}

// Each window is read once for each column of tiles, which few filters cannot pay for. On Hopper, a tap takes
// whole lines of channels.
static bool beats_library(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    const int64_t *weights = choice->convolution.weights;
    int64_t channels = weights[2];
    fw_expr pixels = choice->convolution.pixels;
    bool is_efficient = traits->tensor_cores == FW_WARPGROUP_CORES
                            ? channels <= FW_CHANNEL_CHUNK || 4 * channels >= 3 * whole_lines(channels)
                            : weights[0] * weights[1] * channels <= DEEPEST_FOR_WARPS;
    return is_efficient && weights[3] >= FEWEST_FILTERS && fw_decide_le(algebra, pixels, MOST_PIXELS) &&
           (fw_expr_is_int(algebra, pixels, NULL) || !fw_decide_le(algebra, pixels, MOST_VARYING_PIXELS));
}

bool fw_cuda_convolves(const fw_traits *traits, fw_algebra *algebra, const fw_choice *choice) {
    if (!fw_offers(choice, FW_FORM_ROUTINE) || !fw_is_half(choice->dtype) || !traits->tensor_cores ||
        choice->convolution.has_groups) {
        return false;
    }
    bool is_near = is_within_reach(choice->convolution.window, choice->convolution.weights);
    // Patches are quickly copied into the rows of a matmul, unless they have whole lines to read in place.
    if (fw_offers(choice, FW_FORM_MATMUL) && (!is_near || choice->convolution.weights[2] % LINE)) {
        return false;
    }
    return traits->avoids_libraries || !fw_offers(choice, FW_FORM_LIBRARY) ||
           (is_near && beats_library(traits, algebra, choice));
}

static bool covers(const fw_traits *traits, const fw_graph *graph, const fw_node *node) {
    (void)traits;
    (void)graph;
    return fw_is_half(node->dtype);
}

// The matmul's arrays. Those of its operands only give their sizes.
static void as_matrices(const fw_array *arrays, bool uses_wgmma, fw_array matrices[FW_ROUTINE_ARRAYS]) {
    const int64_t *result = arrays[RESULT].sizes;
    const int64_t *weights = arrays[WEIGHTS].sizes;
    int64_t rows =
        FW_MIN(result[0], FW_MIN(result[1], result[2])) < 0 ? -1 : result[0] * result[1] * result[2];
    int64_t depth = weights[0] * weights[1] * (uses_wgmma ? whole_lines(weights[2]) : weights[2]);
    fw_dtype dtype = arrays[RESULT].dtype;
    matrices[RESULT] = (fw_array){arrays[RESULT].data, dtype, 3, {1, rows, result[3]}, {0, result[3], 1}};
    matrices[IMAGE] = (fw_array){arrays[IMAGE].data, dtype, 3, {1, rows, depth}, {0, depth, 1}};
    matrices[WEIGHTS] = (fw_array){arrays[WEIGHTS].data, dtype, 3, {1, depth, result[3]}, {0, 1, depth}};
    matrices[BIAS] = arrays[BIAS];
}

static const char *loader_of(fw_context *context, const fw_routine *routine, const way *w) {
    const int64_t *weights = routine->arrays[WEIGHTS].sizes;
    fw_text text = {.context = context};
    fw_print(&text, "#define USES_WGMMA %d\ntypedef %s offset;\n", w->uses_wgmma,
             w->is_general ? "i64" : "u32");
    fw_print(&text, "constexpr u32 CHANNELS = %lld, TAPS_ACROSS = %lld, TAPS = %lld", (long long)weights[2],
             (long long)weights[1], (long long)weights[0] * weights[1]);
    for (int n = 0; n < FW_WINDOW_FACTS; n++) {
        fw_print(&text, ", %s_%c = %lld", (const char *[]){"STRIDE", "PADDING", "DILATION"}[n / 2],
                 "YX"[n % 2], (long long)routine->window[n]);
    }
    fw_print(&text, ";\n%s", fw_convolve_source);
    return fw_text_string(&text);
}

static fw_windowed_tensor windows_of(const fw_routine *routine, const fw_array *arrays, int rows) {
    const fw_array *image = &arrays[IMAGE];
    fw_windowed_tensor windows = {.image = {image->data, image->dtype, 4, .box = {LINE, rows}}};
    for (int dim = 0; dim < 4; dim++) {
        windows.image.sizes[dim] = image->sizes[3 - dim];
        windows.image.strides[dim] = image->strides[3 - dim];
    }
    for (int dim = 0; dim < 2; dim++) {
        const int64_t *window = routine->window + 1 - dim;
        windows.strides[dim] = window[FW_WINDOW_STRIDE];
        windows.first[dim] = -window[FW_WINDOW_PADDING];
        windows.last[dim] = windows.first[dim] + (arrays[RESULT].sizes[2 - dim] - 1) * windows.strides[dim];
    }
    return windows;
}

// Lists the tilings of one family of kernels, and gives the way that they share.
static int rank_tilings(const fw_cuda_device *device, const fw_routine *routine, way *w, fw_tiling *tilings) {
    fw_cuda_device family = *device;
    family.has_wgmma = w->uses_wgmma;
    w->product = *routine;
    as_matrices(routine->arrays, w->uses_wgmma, w->product.arrays);
    w->product.hints.depth = w->product.arrays[IMAGE].sizes[2];
    fw_tiled_problem problem;
    return fw_describe_tiled(&family, &w->product, &problem) ? fw_rank_tilings(&family, &problem, tilings)
                                                             : 0;
}

static void prepare(fw_cuda_batch *batch, fw_cuda_kernel *kernel, const fw_workload *workload) {
    const fw_routine *routine = kernel->routine;
    convolution *own = FW_NEW(batch->context, convolution, 1);
    way first = {.uses_wgmma = kernel->device->has_wgmma &&
                               is_within_reach(routine->window, routine->arrays[WEIGHTS].sizes)};
    fw_tiling tilings[FW_MOST_TILINGS];
    bool is_timed = workload->tunes && (!routine->kernel || fw_may_be_repeated(routine->kernel));
    int count = rank_tilings(kernel->device, routine, &first, tilings);
    own->count = FW_MIN(count, is_timed ? TUNED_TILINGS : 1);
    fw_text name = {.context = batch->context};
    fw_print(&name, "%lld %lld", (long long)routine->hints.rows, (long long)routine->hints.columns[0]);
    for (int n = 0; n < own->count; n++) {
        way *w = &own->ways[n];
        *w = first;
        w->tiling = tilings[n];
        w->tiled = fw_tiled_prepare_with(batch, kernel->device, &w->product, w->tiling,
                                         loader_of(batch->context, routine, w));
        fw_print(&name, "\n%s", is_timed ? fw_tiled_function(w->tiled)->source : "");
    }
    own->chosen = own->count > 1 ? -1 : 0;
    own->tuning_name = fw_text_string(&name);
    kernel->state = own;
    kernel->function = own->count == 1 ? fw_tiled_function(own->ways[0].tiled) : NULL;
}

// As in convolve.cu.
typedef struct {
    union {
        fw_cu_tensor_map map;
        struct {
            void *data;
            int64_t leading, batch_stride;
        } plain;
    } weights, image;
    uint32_t height, width, result_height, result_width;
    int64_t strides[3];
} operands_argument;

typedef struct {
    const fw_cuda_kernel *kernel;
    const fw_launch *epilogue;
    fw_array arrays[FW_ROUTINE_ARRAYS];
} call;

static bool takes(const way *w, const call *c, const fw_queue *queue) {
    fw_array matrices[1][FW_ROUTINE_ARRAYS];
    as_matrices(c->arrays, w->uses_wgmma, matrices[0]);
    fw_windowed_tensor windows = windows_of(c->kernel->routine, c->arrays, w->tiling.rows);
    return w->tiled && fw_tiled_takes(w->tiled, &(fw_routine_launch){0, 1, matrices, c->epilogue}, queue) &&
           (w->uses_wgmma ? fw_cuda_can_map_windows(&windows)
                          : w->is_general || fw_cuda_extent_of(&c->arrays[IMAGE]) / CHUNK <= UINT32_MAX);
}

static bool launch(const way *w, const call *c, fw_queue *queue) {
    const fw_array *image = &c->arrays[IMAGE];
    const fw_array *weights = &c->arrays[WEIGHTS];
    int64_t taps = weights->sizes[0] * weights->sizes[1];
    int64_t channels = weights->sizes[2];
    operands_argument operands = {
        .weights.plain = {.data = weights->data, .leading = taps * channels},
        .image.plain = {.data = image->data},
        (uint32_t)image->sizes[1],
        (uint32_t)image->sizes[2],
        (uint32_t)c->arrays[RESULT].sizes[1],
        (uint32_t)c->arrays[RESULT].sizes[2],
        {image->strides[0] / CHUNK, image->strides[1] / CHUNK, image->strides[2] / CHUNK}};
    if (w->uses_wgmma) {
        fw_windowed_tensor windows = windows_of(c->kernel->routine, c->arrays, w->tiling.rows);
        fw_boxed_tensor filters = {weights->data,
                                   weights->dtype,
                                   3,
                                   {channels, weights->sizes[3], taps},
                                   {1, taps * channels, channels},
                                   {LINE, w->tiling.columns / w->tiling.abreast, 1}};
        if (!fw_cuda_map_windows(c->kernel->device, &windows, &operands.image.map, queue->error) ||
            !fw_cuda_map_tensor(c->kernel->device, &filters, &operands.weights.map, queue->error)) {
            return false;
        }
    }
    fw_array matrices[1][FW_ROUTINE_ARRAYS];
    as_matrices(c->arrays, w->uses_wgmma, matrices[0]);
    fw_routine_launch product = {0, 1, matrices, w->is_general ? NULL : c->epilogue};
    return fw_tiled_launch_with(w->tiled, &product, &operands, queue);
}

typedef struct {
    const call *call;
    fw_queue *queue;
} late_launch;

// It asks the least: `mma.sync`, 64-bit addresses, no alignment of the result and no epilogue.
static bool launch_general(fw_cuda_batch *batch, void *state) {
    const late_launch *late = state;
    const fw_cuda_kernel *kernel = late->call->kernel;
    way w = {.is_general = true};
    fw_routine bare = *kernel->routine;
    bare.kernel = NULL;
    bare.epilogue.has_kernel = false;
    fw_tiling tilings[FW_MOST_TILINGS];
    if (rank_tilings(kernel->device, &bare, &w, tilings)) {
        w.product.arrays[RESULT].strides[1] = -1;
        w.tiling = tilings[0];
        w.tiled = fw_tiled_prepare_with(batch, kernel->device, &w.product, w.tiling,
                                        loader_of(batch->context, &bare, &w));
        FW_LAST(batch->functions)->is_optional = false;
        fw_cuda_compile(kernel->compiler, batch);
    }
    if (!takes(&w, late->call, late->queue)) {
        fw_fail(batch->context, FW_ERROR_DEVICE, "a convolution has too many pixels for its kernel");
    }
    return launch(&w, late->call, late->queue);
}

static bool run_way(void *state, int number, fw_queue *queue) {
    const call *c = state;
    const way *w = &((const convolution *)c->kernel->state)->ways[number];
    return takes(w, c, queue)
               ? launch(w, c, queue)
               : fw_cuda_launch_late(c->kernel, launch_general, &(late_launch){c, queue}, c->epilogue, queue);
}

static bool perform(const fw_cuda_kernel *kernel, const fw_routine_launch *given, fw_queue *queue) {
    convolution *own = kernel->state;
    call c = {.kernel = kernel, .epilogue = given->epilogue};
    for (uint32_t n = 0; n < kernel->routine->array_count; n++) {
        c.arrays[n] = given->arrays[0][n];
    }
    if (!fw_cuda_align(kernel->device, &c.arrays[IMAGE], 2, queue)) {
        return false;
    }
    int number = queue->settings & FW_RUN_DETERMINISTIC ? 0 : own->chosen; // Timings differ between runs.
    if (number < 0) {
        fw_cuda_candidates candidates = {own->tuning_name, own->count, run_way, &c};
        own->chosen = number = fw_cuda_quickest(kernel->compiler, kernel->device, &candidates, queue);
    }
    return run_way(&c, FW_MAX(number, 0), queue);
}

const fw_cuda_implementation fw_convolve_on_cuda = {.covers = covers, .prepare = prepare, .perform = perform};
