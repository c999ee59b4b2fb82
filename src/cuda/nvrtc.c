// Opens NVRTC, picks the nearest architecture that it knows and the options that its version has, and
// compiles one source at a time. The version and the options together are part of the cubin cache's key.
#include "cuda/nvrtc.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Code for these runs only on that very chip.
static bool is_tegra(int architecture) {
    return architecture == 72 || architecture == 87 || architecture == 88 || architecture == 101 ||
           architecture == 110;
}

// Machine code also runs on the later members of its architecture's family. Returns 0 if none fits.
static int nearest_architecture(const fw_nvrtc_library *library, int wanted) {
    int known[256];
    int count = 0;
    if (library->nvrtcGetNumSupportedArchs(&count) || count > (int)FW_COUNT(known) ||
        library->nvrtcGetSupportedArchs(known)) {
        return 0;
    }
    int nearest = 0;
    for (int n = 0; n < count; n++) {
        if (known[n] == wanted ||
            (known[n] / 10 == wanted / 10 && known[n] < wanted && !is_tegra(known[n]))) {
            nearest = FW_MAX(nearest, known[n]);
        }
    }
    return nearest;
}

static void choose_options(fw_nvrtc *nvrtc, int version, int architecture) {
    // Only `sm_90a` has Hopper's own instructions, and no later GPU takes its PTX.
    (void)snprintf(nvrtc->architecture_option, sizeof nvrtc->architecture_option,
                   "--gpu-architecture=sm_%d%s", architecture,
                   architecture == 90 && !nvrtc->gives_ptx ? "a" : "");
    const struct {
        const char *text;
        int since;
    } options[] = {
        {nvrtc->architecture_option, 0},
        {"--std=c++17", 0},
        {"--fmad=false", 0},
        {"--disable-warnings", 0},
        {"--device-as-default-execution-space", 0}, // Before 13.2, a generic lambda is otherwise the host's.
        {"--minimal", 1204},  // Skips the declarations of textures and the device runtime.
        {"--no-cache", 1209}, // NVRTC's own cache would start the driver.
    };
    (void)snprintf(nvrtc->identity, sizeof nvrtc->identity, "nvrtc %d%s", version,
                   nvrtc->gives_ptx ? " ptx" : "");
    for (size_t n = 0; n < FW_COUNT(options) && options[n].since <= version; n++) {
        size_t used = strlen(nvrtc->identity);
        (void)snprintf(nvrtc->identity + used, sizeof nvrtc->identity - used, " %s", options[n].text);
        nvrtc->options[nvrtc->option_count++] = options[n].text;
    }
}

bool fw_nvrtc_open(fw_nvrtc *nvrtc, const fw_cuda_device *device, const char *path, fw_error *error) {
    static const char *const sonames[] = {FW_NVRTC_FILE(13), FW_NVRTC_FILE(12), NULL};
    static const char *const names[] = {FW_NVRTC_FUNCTIONS(FW_LIBRARY_NAME) NULL};
    *nvrtc = (fw_nvrtc){.gives_ptx = device->is_held};
    bool driver_is_12 = !device->is_offline && device->driver_version < 13000; // It cannot load code of 13.
    if (!fw_library_bind(path, sonames + driver_is_12, names, &nvrtc->library, error)) {
        return false;
    }
    int major = 0;
    int minor = 0;
    nvrtc->library.nvrtcVersion(&major, &minor);
    fw_open_nvrtc_builtins((const void *)nvrtc->library.nvrtcVersion, major, minor);
    int architecture = nearest_architecture(&nvrtc->library, device->architecture);
    if (!architecture) {
        return fw_error_set(error, FW_ERROR_UNAVAILABLE, "NVRTC %d.%d cannot compile for sm_%d", major, minor,
                            device->architecture);
    }
    choose_options(nvrtc, 100 * major + minor, architecture);
    return true;
}

static void add_log(const fw_nvrtc_library *library, fw_nvrtc_program program, fw_error *error) {
    size_t bytes = 0;
    char *log = library->nvrtcGetProgramLogSize(program, &bytes) ? NULL : calloc(bytes + 1, 1);
    if (log && !library->nvrtcGetProgramLog(program, log)) {
        fw_error_add(error, "\n%s", log);
    }
    free(log);
}

static bool build(const fw_nvrtc *nvrtc, fw_nvrtc_program program, fw_cubin *cubin, fw_error *error) {
    const fw_nvrtc_library *library = &nvrtc->library;
    size_t bytes = 0;
    fw_cu_enum result = library->nvrtcCompileProgram(program, nvrtc->option_count, nvrtc->options);
    if (result == 0) {
        result = (nvrtc->gives_ptx ? library->nvrtcGetPTXSize : library->nvrtcGetCUBINSize)(program, &bytes);
    }
    if (result) {
        fw_error_set(error, FW_ERROR_UNAVAILABLE, "NVRTC could not compile a kernel: %s",
                     library->nvrtcGetErrorString(result));
        add_log(library, program, error);
        return false;
    }
    char *code = malloc(bytes);
    if (!code || (nvrtc->gives_ptx ? library->nvrtcGetPTX : library->nvrtcGetCUBIN)(program, code)) {
        free(code);
        return fw_error_set(error, FW_ERROR_MEMORY, "out of memory while compiling for CUDA");
    }
    *cubin = (fw_cubin){code, bytes};
    return true;
}

bool fw_nvrtc_compile(const fw_nvrtc *nvrtc, const char *source, fw_cubin *cubin, fw_error *error) {
    fw_nvrtc_program program = NULL;
    fw_cu_enum result = nvrtc->library.nvrtcCreateProgram(&program, source, "fatwood.cu", 0, NULL, NULL);
    if (result) {
        return fw_error_set(error, FW_ERROR_DEVICE, "NVRTC could not start: %s",
                            nvrtc->library.nvrtcGetErrorString(result));
    }
    bool is_built = build(nvrtc, program, cubin, error);
    nvrtc->library.nvrtcDestroyProgram(&program);
    return is_built;
}
