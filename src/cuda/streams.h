// What Fatwood keeps for each stream that runs plans on a device.
//
// A kernel whose check fails sets a word in memory of the host, so looking for a fault never waits for the
// device. Each stream has its own words, so that one request's bad index is never raised in another's. A
// graph that the caller captures may be replayed on any stream, so its faults go to the capturing thread.
#ifndef FW_CUDA_STREAMS_H
#define FW_CUDA_STREAMS_H

#include "cuda/device.h"

// Any number of threads may use it at once. All but `new` and `free` need the device's context.
typedef struct fw_cuda_streams fw_cuda_streams;

fw_cuda_streams *fw_cuda_streams_new(const fw_cuda_device *device, fw_error *error);
void fw_cuda_streams_free(fw_cuda_streams *streams);

// Where the queue's kernels report: the device's address of a word for each kind of fault.
fw_cu_address fw_cuda_fault_words(fw_cuda_streams *streams, const fw_queue *queue);

// Moves the faults that have come to light to the queue.
void fw_cuda_collect_faults(fw_cuda_streams *streams, fw_queue *queue);

// The private stream on which calls are captured for this queue's graphs. No two streams share one, since
// libraries keep a workspace for each. NULL after setting the error.
fw_cu_stream fw_cuda_capture_stream(fw_cuda_streams *streams, fw_queue *queue);

#endif
