// Wine 8 lacks this DLL of Windows 10. Packages in Rust, such as safetensors, take their random bytes from
// it. It does without the C runtime and its headers, which Zig would take minutes to build once more.
#include <stddef.h>
#include <stdint.h>

enum { SYSTEM_PREFERRED_RNG = 2 };

int32_t BCryptGenRandom(void *algorithm, uint8_t *bytes, uint32_t count, uint32_t flags);

__declspec(dllexport) int ProcessPrng(uint8_t *bytes, size_t count) {
    return BCryptGenRandom(NULL, bytes, (uint32_t)count, SYSTEM_PREFERRED_RNG) == 0;
}

int DllMainCRTStartup(void) {
    return 1;
}
