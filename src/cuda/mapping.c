// Chooses a kernel's launch shape by a heuristic, from the hints of its loops. It first takes the widest
// vector accesses that alignment allows. In a kernel that reduces, it then doubles the threads that share a
// row until the device has enough work, or each thread has few enough columns.
#include "cuda/mapping.h"

enum {
    ACCESS_BYTES = 16,
    SECTOR_ELEMENTS = 16, // Of the half types.
    BLOCK = 256,
    WARP = 32,
    LONG_ROW = 1 << 15,
    MAX_TEAM = 1024,
    THREADS_PER_MULTIPROCESSOR = 512,
    SHARED_BYTES = 48 << 10 // What a block may declare, on every architecture.
};

bool fw_is_packed(const fw_kernel *kernel, const fw_inst *access, int width) {
    int bytes = fw_dtype_bytes(access->dtype);
    return width > 1 && fw_has_step(kernel, access, 1) &&
           access->alignment * bytes >= FW_MIN(width * bytes, ACCESS_BYTES);
}

uint8_t *fw_alignments(fw_context *context, const fw_kernel *kernel, int width) {
    uint8_t *alignments = FW_NEW(context, uint8_t, kernel->buffers.count);
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if ((inst->kind == FW_INST_LOAD || inst->kind == FW_INST_STORE) &&
            fw_is_packed(kernel, inst, width)) {
            alignments[inst->number] = (uint8_t)FW_MIN(width * fw_dtype_bytes(inst->dtype), ACCESS_BYTES);
        }
    }
    return alignments;
}

// The widest at which most of the contiguous accesses are packed, and the narrowest type fills an access.
static int choose_width(const fw_kernel *kernel) {
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_REDUCE && kernel->is_ragged &&
            (kernel->insts.at[inst->operands[1]].varies | kernel->insts.at[inst->operands[2]].varies) >>
                    kernel->vector_loop &
                1) {
            return 1;
        }
    }
    for (int width = (int)FW_MIN(FW_MAX_WIDTH, kernel->loops[kernel->vector_loop].alignment); width > 1;
         width /= 2) {
        int balance = 0;
        bool is_needed = false;
        for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
            const fw_inst *step = &kernel->insts.at[inst->operands[1]];
            if ((inst->kind != FW_INST_LOAD && inst->kind != FW_INST_STORE) ||
                step->kind != FW_INST_CONSTANT) {
                continue;
            }
            // Stores that lie a little apart share sectors only if neighbouring threads make them.
            balance -= inst->kind == FW_INST_STORE && step->scalar.integer > 1 &&
                       step->scalar.integer < SECTOR_ELEMENTS;
            if (step->scalar.integer == 1) {
                balance += fw_is_packed(kernel, inst, width) ? 1 : -1;
                is_needed |= width * fw_dtype_bytes(inst->dtype) <= ACCESS_BYTES;
            }
        }
        if (is_needed && balance > 0) {
            return width;
        }
    }
    return 1;
}

// The launch of a kernel that reads little is a good part of its time. If it writes still less, as a matmul
// with one row does, latency bounds it. Any other would only pay for fetching twice.
static void choose_overlap(const fw_kernel *kernel, fw_mapping *mapping) {
    enum { MOST_READ = 1 << 23, MOST_WRITTEN = 1 << 17 };
    double rows = 1;
    double points = 1;
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        points *= (double)kernel->loops[loop].hint;
        rows = loop < kernel->outer_count ? points : rows;
    }
    bool stores_in_pass = false;
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        stores_in_pass |= inst->kind == FW_INST_STORE && inst->block & 1;
    }
    mapping->overlaps = points <= MOST_READ;
    mapping->prefetches =
        mapping->overlaps && !kernel->is_ragged && (stores_in_pass ? points : rows) <= MOST_WRITTEN;
}

// As `join_along` and `join_across` of the prelude use it.
fw_shared_memory fw_shared_memory_of(const fw_kernel *kernel, fw_mapping mapping) {
    int widest = 0;
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        widest = inst->kind == FW_INST_REDUCE ? FW_MAX(widest, fw_dtype_bytes(inst->dtype)) : widest;
    }
    if (kernel->vector_loop >= kernel->outer_count) {
        return (fw_shared_memory){mapping.team > WARP ? mapping.team / WARP * widest : 0, 0};
    }
    int spans = mapping.team * mapping.rows / FW_MAX(mapping.rows, WARP);
    int joined = spans > 1 ? mapping.width * mapping.rows * widest : 0;
    return (fw_shared_memory){spans * joined, joined};
}

static bool fits(const fw_kernel *kernel, fw_mapping mapping) {
    fw_shared_memory needed = fw_shared_memory_of(kernel, mapping);
    int threads = mapping.team * mapping.rows;
    return threads >= WARP && threads <= MAX_TEAM &&
           needed.partial_bytes + needed.joined_bytes <= SHARED_BYTES;
}

fw_mapping fw_plainest_mapping(const fw_kernel *kernel) {
    // A kept row would need a register for each column.
    int team = kernel->keeps_rows ? BLOCK : 1;
    return (fw_mapping){.is_general = true, .width = 1, .team = team, .rows = BLOCK / team, .iterations = 1};
}

// Whether a pointwise kernel has so few points, and so much to do for each, that it lasts as long as one
// thread's arithmetic. That of many merged batch norms is one, and so is the update of many small weights.
static bool is_bound_by_one_thread(const fw_kernel *kernel) {
    enum { FEW_POINTS = 1 << 18, MANY_ROOTS = 4 };
    int roots = 0;
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        roots += inst->kind == FW_INST_APPLY && inst->op == FW_OP_SQRT;
    }
    double points = 1;
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        points *= (double)kernel->loops[loop].hint;
    }
    return kernel->loop_count == kernel->outer_count && points <= FEW_POINTS && roots >= MANY_ROOTS;
}

fw_mapping fw_map_kernel(const fw_kernel *kernel, bool is_general, const fw_cuda_device *device) {
    fw_mapping mapping = {.is_general = is_general,
                          .width = is_general || is_bound_by_one_thread(kernel) ? 1 : choose_width(kernel),
                          .team = 1,
                          .rows = BLOCK,
                          .iterations = 1};
    double points[2] = {1, 1};
    for (uint32_t loop = 0; loop < kernel->loop_count; loop++) {
        points[loop >= kernel->outer_count] *=
            (double)kernel->loops[loop].hint / (loop == kernel->vector_loop ? mapping.width : 1);
    }
    double rows = points[0];
    double columns = points[1];
    double wanted = (double)device->multiprocessors * THREADS_PER_MULTIPROCESSOR;
    if (device->overlaps_kernels) {
        choose_overlap(kernel, &mapping);
    }
    if (kernel->is_ragged) {
        mapping.rows = BLOCK / 2;
    } else if (kernel->loop_count == kernel->outer_count) {
        // A thread with a narrow access needs several under way to keep memory busy.
        bool is_light = kernel->insts.count < 64 && mapping.width <= 2 && rows > 32 * wanted;
        mapping.iterations = is_light ? 8 / mapping.width : 1;
    } else if (kernel->vector_loop < kernel->outer_count) {
        while (mapping.team < BLOCK && rows * mapping.team < wanted && 4 * mapping.team < columns) {
            mapping.team *= 2;
        }
        mapping.rows = FW_MAX(BLOCK / mapping.team,
                              FW_MIN(2 * SECTOR_ELEMENTS / mapping.width, MAX_TEAM / mapping.team));
        while (mapping.team > 1 && !fits(kernel, mapping)) {
            mapping.team /= 2;
        }
    } else {
        int per_thread = kernel->keeps_rows ? 24 / mapping.width : 32 / FW_MAX(mapping.width / 2, 1);
        // With several blocks on a multiprocessor, one's pass over memory overlaps another's arithmetic.
        per_thread *= columns * mapping.width > LONG_ROW && FW_LAST(kernel->insts).block > 2 ? 5 : 1;
        while (mapping.team < MAX_TEAM && mapping.team < columns &&
               (mapping.team < WARP / 4 || mapping.team * per_thread < columns ||
                rows * mapping.team < wanted)) {
            mapping.team *= 2;
        }
        mapping.rows = mapping.team > WARP ? 1 : BLOCK / 2 / mapping.team;
    }
    return mapping;
}

bool fw_may_be_repeated(const fw_kernel *kernel) {
    for (const fw_inst *inst = kernel->insts.at; inst < kernel->insts.at + kernel->insts.count; inst++) {
        if (inst->kind == FW_INST_LOAD ? kernel->buffers.at[inst->number].is_written
                                       : inst->kind == FW_INST_STORE && inst->op) {
            return false;
        }
    }
    return true;
}

int fw_vary_mapping(const fw_kernel *kernel, fw_mapping mappings[FW_MOST_MAPPINGS]) {
    static const int powers[FW_MOST_MAPPINGS - 1] = {-2, -1, 1, 2};
    bool has_teams = kernel->loop_count > kernel->outer_count && !kernel->is_ragged;
    int count = 1;
    for (size_t n = 0; n < FW_COUNT(powers) && fw_may_be_repeated(kernel); n++) {
        fw_mapping other = mappings[0];
        if (has_teams) {
            other.team = powers[n] < 0 ? other.team >> -powers[n] : other.team << powers[n];
            bool is_along = kernel->vector_loop >= kernel->outer_count;
            other.rows =
                is_along && other.team > WARP ? 1 : FW_MAX(other.rows, BLOCK / 2 / FW_MAX(other.team, 1));
        } else {
            other.rows = powers[n] < 0 ? other.rows >> -powers[n] : other.rows;
            other.iterations = powers[n] > 0 ? other.iterations << powers[n] : other.iterations;
        }
        if (fits(kernel, other)) {
            mappings[count++] = other;
        }
    }
    return count;
}
