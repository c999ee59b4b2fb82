// The host's side of tensor_cores.cu: Hopper's products as source, and the descriptions of tensors for TMA.
#ifndef FW_CUDA_TENSOR_CORES_H
#define FW_CUDA_TENSOR_CORES_H

#include "cuda/device.h"

extern const char fw_tensor_cores_source[];

// One instruction `wgmma`, in which a warpgroup multiplies 64 rows by some columns, over 32 bytes of depth.
typedef struct {
    fw_dtype dtype; // Of the operands. f32 stands for TF32, and u8 for FP8.
    int columns;    // A multiple of 8, up to 256.
    bool has_left_in_registers;
    bool is_transposed[2]; // An operand's lines do not run along the depth. Only in a half type.
} fw_wgmma;

// The instruction names each of its registers, so it takes a function of its own for each width. This defines
//
//     name(f32 (&sums)[columns / 2], u64 left, u64 right, bool adds); // Or `const u32 (&left)[4]`.
//
// Warp w has rows 16 w to 16 w + 15, and each four of its sums lie as those of `mma`, for 8 columns.
const char *fw_cuda_wgmma_source(fw_context *context, const char *name, fw_wgmma product);

enum { FW_BOX_RANK = 5 };

// A tensor, and the box of it that one copy takes. Dimensions go from the innermost, whose stride is 1.
typedef struct {
    const void *data;
    fw_dtype dtype; // An f32 is rounded to TF32 on its way.
    int rank;
    int64_t sizes[FW_BOX_RANK], strides[FW_BOX_RANK];
    int box[FW_BOX_RANK]; // Each is at most 256. The first is 128 bytes long, and the copy is swizzled.
} fw_boxed_tensor;

// The tensor must start at a multiple of 16 bytes, and its other strides must be such multiples too, where
// its size is not 1. Returns false after setting the error.
bool fw_cuda_map_tensor(const fw_cuda_device *device, const fw_boxed_tensor *tensor, fw_cu_tensor_map *map,
                        fw_error *error);

// TMA's limits for the stride of windows, and for how far the first and the last lie from an image's edges.
enum { FW_LONGEST_WINDOW_STRIDE = 8, FW_FARTHEST_WINDOW = 127 };

// Images [N, H, W, C] of a half type, and where their windows start along the width and the height. The box
// has the channels and the windows of one copy.
typedef struct {
    fw_boxed_tensor image;
    int64_t first[2], last[2], strides[2];
} fw_windowed_tensor;

// For `copy_windows`. The second is like `fw_cuda_map_tensor`.
bool fw_cuda_can_map_windows(const fw_windowed_tensor *windows);
bool fw_cuda_map_windows(const fw_cuda_device *device, const fw_windowed_tensor *windows,
                         fw_cu_tensor_map *map, fw_error *error);

#endif
