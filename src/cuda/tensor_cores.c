#include "cuda/tensor_cores.h"

#include <stdlib.h>

enum { PRODUCT_BYTES = 32, LEFT_REGISTERS = 4, CHUNK_BYTES = 16 };

const char *fw_cuda_wgmma_source(fw_context *context, const char *name, fw_wgmma product) {
    static const char *const types[FW_DTYPE_COUNT] = {
        [FW_U8] = "e4m3", [FW_F16] = "f16", [FW_BF16] = "bf16", [FW_F32] = "tf32"};
    bool in_registers = product.has_left_in_registers;
    int sums = product.columns / 2;
    int right = sums + (in_registers ? LEFT_REGISTERS : 1); // The number of that operand of the `asm`.
    fw_text text = {.context = context};
    fw_print(&text, "INLINE void %s(f32 (&sums)[%d], %s, u64 right, bool adds) {\n", name, sums,
             in_registers ? "const u32 (&left)[4]" : "u64 left");
    fw_print(&text, "asm volatile(\"{ .reg .pred adds; setp.ne.b32 adds, %%%d, 0; ", right + 1);
    fw_print(&text, "wgmma.mma_async.sync.aligned.m64n%dk%d.f32.%s.%s {", product.columns,
             PRODUCT_BYTES / fw_dtype_bytes(product.dtype), types[product.dtype], types[product.dtype]);
    for (int n = 0; n < right; n++) {
        fw_print(&text, "%s%%%d", n == sums ? (in_registers ? "}, {" : "}, ") : n ? "," : "", n);
    }
    fw_print(&text, "%s, %%%d, adds, 1, 1", in_registers ? "}" : "", right);
    for (int n = in_registers; fw_is_half(product.dtype) && n < 2; n++) {
        fw_print(&text, ", %d", product.is_transposed[n]);
    }
    fw_print(&text, "; }\"\n:");
    for (int n = 0; n < sums; n++) {
        fw_print(&text, "%s \"+f\"(sums[%d])", n ? "," : "", n);
    }
    fw_print(&text, "\n: %s, \"l\"(right), \"r\"((int)adds));\n}\n",
             in_registers ? "\"r\"(left[0]), \"r\"(left[1]), \"r\"(left[2]), \"r\"(left[3])" : "\"l\"(left)");
    return fw_text_string(&text);
}

// With strides in bytes.
static void measure(const fw_boxed_tensor *tensor, uint64_t *sizes, uint64_t *strides) {
    for (int dim = 0; dim < tensor->rank; dim++) {
        sizes[dim] = (uint64_t)tensor->sizes[dim];
        strides[dim] =
            sizes[dim] == 1 ? CHUNK_BYTES : (uint64_t)(tensor->strides[dim] * fw_dtype_bytes(tensor->dtype));
    }
}

bool fw_cuda_map_tensor(const fw_cuda_device *device, const fw_boxed_tensor *tensor, fw_cu_tensor_map *map,
                        fw_error *error) {
    static const fw_cu_enum types[] = {[1] = FW_CU_TENSOR_MAP_DATA_TYPE_UINT8,
                                       [2] = FW_CU_TENSOR_MAP_DATA_TYPE_UINT16,
                                       [4] = FW_CU_TENSOR_MAP_DATA_TYPE_TFLOAT32};
    static const uint32_t steps[FW_BOX_RANK] = {1, 1, 1, 1, 1};
    int bytes = fw_dtype_bytes(tensor->dtype);
    uint64_t sizes[FW_BOX_RANK];
    uint64_t strides[FW_BOX_RANK];
    uint32_t box[FW_BOX_RANK];
    measure(tensor, sizes, strides);
    for (int dim = 0; dim < tensor->rank; dim++) {
        box[dim] = (uint32_t)tensor->box[dim];
    }
    fw_cu_enum result = device->driver.cuTensorMapEncodeTiled(
        map, types[bytes], (uint32_t)tensor->rank, (void *)tensor->data, sizes, strides + 1, box, steps,
        FW_CU_TENSOR_MAP_INTERLEAVE_NONE, FW_CU_TENSOR_MAP_SWIZZLE_128B,
        FW_CU_TENSOR_MAP_L2_PROMOTION_L2_128B, FW_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return fw_cuda_succeeded(device, result, "describe a tensor", error);
}

// How far the last window starts past the last pixel.
static int64_t overhang(const fw_windowed_tensor *windows, int dim) {
    return windows->last[dim] - (windows->image.sizes[1 + dim] - 1);
}

bool fw_cuda_can_map_windows(const fw_windowed_tensor *windows) {
    bool fits = true;
    for (int dim = 0; dim < 2; dim++) {
        fits = fits && windows->image.sizes[1 + dim] > 0 &&
               windows->strides[dim] <= FW_LONGEST_WINDOW_STRIDE &&
               FW_MAX(llabs(windows->first[dim]), llabs(overhang(windows, dim))) <= FW_FARTHEST_WINDOW;
    }
    return fits;
}

bool fw_cuda_map_windows(const fw_cuda_device *device, const fw_windowed_tensor *windows,
                         fw_cu_tensor_map *map, fw_error *error) {
    const fw_boxed_tensor *image = &windows->image;
    uint64_t sizes[FW_BOX_RANK];
    uint64_t strides[FW_BOX_RANK];
    measure(image, sizes, strides);
    int lower[] = {(int)windows->first[0], (int)windows->first[1]};
    int upper[] = {(int)overhang(windows, 0), (int)overhang(windows, 1)};
    uint32_t steps[] = {1, (uint32_t)windows->strides[0], (uint32_t)windows->strides[1], 1};
    fw_cu_enum result = device->driver.cuTensorMapEncodeIm2col(
        map, FW_CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, (void *)image->data, sizes, strides + 1, lower, upper,
        (uint32_t)image->box[0], (uint32_t)image->box[1], steps, FW_CU_TENSOR_MAP_INTERLEAVE_NONE,
        FW_CU_TENSOR_MAP_SWIZZLE_128B, FW_CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        FW_CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    return fw_cuda_succeeded(device, result, "describe an image", error);
}
