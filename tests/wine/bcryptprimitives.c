// Wine 8 lacks this DLL of Windows 10.
// Packages in Rust, such as safetensors, take their random bytes from it.
#include <windows.h>

#include <bcrypt.h>

__declspec(dllexport) BOOL ProcessPrng(BYTE *bytes, SIZE_T count) {
    return BCryptGenRandom(NULL, bytes, (ULONG)count, BCRYPT_USE_SYSTEM_PREFERRED_RNG) == 0;
}
