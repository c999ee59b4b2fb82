"""Collects the sources that Fatwood gives NVRTC, and compiles many at once.

Two thirds of NVRTC's time on a small kernel go into starting and reading the prelude. So a sweep over
thousands of kernels puts them side by side in namespaces, after one prelude.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

PRELUDE = (Path(__file__).parents[1] / "src/cuda/prelude.cu").read_text()
KERNELS_IN_A_BATCH = 48

# It finds NVRTC's other functions in the real library, which it is linked to.
RECORDER = """
#include <stddef.h>
void (*record)(const char *source, int count, const char *const *options);
int nvrtcCreateProgram(const char **program, const char *source) { *program = source; return 0; }
int nvrtcCompileProgram(const char *source, int count, const char *const *options) {
    record(source, count, options);
    return 0;
}
int nvrtcGetCUBINSize(const char *program, size_t *bytes) { *bytes = 1; return 0; }
int nvrtcGetCUBIN(const char *program, char *code) { *code = 0; return 0; }
int nvrtcDestroyProgram(const char **program) { return 0; }
"""


class Recorder:
    """A stand-in for NVRTC, at `path`. It calls `note(source, options)` and compiles nothing."""

    def __init__(self, nvrtc_path, note):
        self._folder = tempfile.TemporaryDirectory()
        self.path = f"{self._folder.name}/recorder.so"
        link = ["-xnone", "-Wl,--no-as-needed", nvrtc_path, f"-Wl,-rpath,{Path(nvrtc_path).parent}"]
        command = ["cc", "-shared", "-fPIC", "-o", self.path, "-xc", "-", *link]
        subprocess.run(command, input=RECORDER, text=True, check=True)
        kind = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int, ctypes.POINTER(ctypes.c_char_p))
        self._callback = kind(lambda source, count, options: note(source.decode(), tuple(options[:count])))
        address = ctypes.cast(self._callback, ctypes.c_void_p).value
        ctypes.c_void_p.in_dll(ctypes.CDLL(self.path), "record").value = address


def errors_of(nvrtc, source, options):
    """NVRTC's log if it fails, and otherwise None."""
    program, log = ctypes.c_void_p(), ctypes.c_size_t()
    assert not nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"fatwood.cu", 0, None, None)
    failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(log))
    text = ctypes.create_string_buffer(log.value)
    nvrtc.nvrtcGetProgramLog(program, text)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    return text.value.decode() or "no log" if failed else None


def has_macros(source):
    return "#" in source.removeprefix(PRELUDE)


def batches_of(sources):
    """A source that defines macros stays alone, since no namespace holds them."""
    plain = [source for source in sources if not has_macros(source)]
    alone = [[source] for source in sources if has_macros(source)]
    return [plain[n : n + KERNELS_IN_A_BATCH] for n in range(0, len(plain), KERNELS_IN_A_BATCH)] + alone


def failures_in(nvrtc, batch, options):
    """Each source of the batch that does not compile, with NVRTC's log."""
    if len(batch) > 1:
        bodies = (source.removeprefix(PRELUDE).replace('extern "C" ', "") for source in batch)
        joined = "".join(f"namespace kernel_{n} {{\n{body}}}\n" for n, body in enumerate(bodies))
        if not errors_of(nvrtc, PRELUDE + joined, options):
            return {}
    return {source: log for source in batch if (log := errors_of(nvrtc, source, options))}
