// Does the work of a memset, in one block. The value is repeated in all four bytes of the pattern.
extern "C" __global__ void fw_fill(unsigned char *memory, unsigned bytes, unsigned pattern) {
    asm volatile("griddepcontrol.wait;" ::: "memory");
    for (unsigned n = threadIdx.x; n < bytes; n += blockDim.x) {
        memory[n] = pattern >> n % 4 * 8;
    }
}
