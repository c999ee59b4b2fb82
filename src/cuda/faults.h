// How a failed check of a kernel reaches the host, which never waits for the device to look for one.
#ifndef FW_CUDA_FAULTS_H
#define FW_CUDA_FAULTS_H

#include "cuda/device.h"

#include <stdatomic.h>

typedef struct {
    atomic_uint *kinds; // A word for each kind of fault, in memory of the host that kernels can write.
    // What kernels get: a word that is set first, and the address of `kinds`. Those that heed faults read
    // that word, since the host's memory is microseconds away.
    fw_cu_address flags;
} fw_cuda_faults;

bool fw_cuda_faults_open(fw_cuda_faults *faults, const fw_cuda_device *device, fw_error *error);
void fw_cuda_faults_close(const fw_cuda_faults *faults, const fw_cuda_device *device);

// Moves those that have come to light to the queue. The device's context must be current.
void fw_cuda_faults_collect(const fw_cuda_faults *faults, const fw_cuda_device *device, fw_queue *queue);

#endif
