"""Machines on which something is wrong: what `fatwood doctor` says, and what a compiled model does."""

import json
import subprocess

import pytest
import torch

import fatwood
from support import needs_gpu, run_command, run_python

# What systemd's MemoryDenyWriteExecute does to a process.
DENY_EXECUTION = """
#include <errno.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

int mprotect(void *start, size_t bytes, int access) {
    errno = EACCES;
    return access & PROT_EXEC ? -1 : syscall(SYS_mprotect, start, bytes, access);
}
"""

RUN_MODEL = """
import json, sys, warnings, torch, fatwood

x = torch.randn(8, 8, device=sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Softplus()).to(x.device)
backend = lambda model, **options: torch.compile(model, backend="fatwood", options=options)
found = []
for compile in (fatwood.compile, backend):
    with warnings.catch_warnings(record=True) as caught:
        run = compile(model)
        for _ in range(4):
            torch.testing.assert_close(run(x), model(x))
    found.append([str(warning.message) for warning in caught if "Fatwood" in str(warning.message)])
try:
    fatwood.compile(model, fallback=False)(x)
except fatwood.UnavailableError as error:
    found.append([str(error)])
print(json.dumps(found))
"""


def examined(**variables):
    done = run_command("doctor", "--json", **variables)
    verdict = json.loads(done.stdout)
    assert done.returncode == (not verdict["works"])
    return verdict["works"], {finding["name"]: finding for finding in verdict["findings"]}


def messages_of_a_model(device, **variables):
    """The warnings of each front end, and then the error that `fallback=False` raises, if it does."""
    done = run_python("-c", RUN_MODEL, device, **variables)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture
def unwritable(tmp_path):
    (tmp_path / "file").touch()
    return str(tmp_path / "file/cache")


def test_a_sound_machine():
    done = run_command("doctor")
    assert done.returncode == 0 and "Fatwood works." in done.stdout and torch.__version__ in done.stdout
    assert done.stdout.count("matches eager") == 1 + torch.cuda.device_count()


def test_executable_memory_is_denied(tmp_path):
    library = tmp_path / "deny.so"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-xc", "-o", library, "-"], input=DENY_EXECUTION.encode(), check=True
    )
    works, findings = examined(LD_PRELOAD=str(library))
    cause = "this system denies executable memory"
    assert not works and cause in findings["kernel on cpu"]["value"]
    assert "MemoryDenyWriteExecute" in findings["kernel on cpu"]["remedy"]
    messages = messages_of_a_model("cpu", LD_PRELOAD=str(library))
    assert [[cause in message for message in some] for some in messages] == [[True]] * 3


@pytest.mark.skipif(
    torch.cuda.is_available() or not torch.version.cuda, reason="it needs CUDA's PyTorch, and no GPU"
)
def test_the_cpu_needs_no_driver_no_nvrtc_and_no_cache(unwritable):
    faults = {"FATWOOD_CACHE_DIR": unwritable, "FATWOOD_NVRTC": "/absent/libnvrtc.so"}
    works, findings = examined(**faults)
    assert works and findings["kernel on cpu"]["status"] == "ok"
    for name, cause in {"cache": "cannot be written", "driver": "libcuda.so.1", "nvrtc": "/absent/"}.items():
        assert findings[name]["status"] == "warning" and cause in findings[name]["value"]
        assert findings[name]["remedy"]
    assert messages_of_a_model("cpu", **faults) == [[], []]


@needs_gpu
def test_a_gpu_without_nvrtc():
    works, findings = examined(FATWOOD_NVRTC="/absent/libnvrtc.so")
    assert not works and "FATWOOD_NVRTC" in findings["kernel on cuda:0"]["remedy"]
    messages = messages_of_a_model("cuda", FATWOOD_NVRTC="/absent/libnvrtc.so")
    assert [["/absent/" in message for message in some] for some in messages] == [[True]] * 3


@needs_gpu
def test_a_gpu_without_a_cache(unwritable):
    messages = [
        message for some in messages_of_a_model("cuda", FATWOOD_CACHE_DIR=unwritable) for message in some
    ]
    assert len(messages) == 1 and "cannot be written" in messages[0]


def test_an_old_torch_gets_one_sentence(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.3.1+cpu")
    with pytest.raises(
        fatwood.UnavailableError, match=r"^Fatwood supports PyTorch 2.4 and later, and this is 2.3.1"
    ):
        fatwood.compile(torch.sin)


def test_clearing_the_cache_leaves_other_files(tmp_path):
    (tmp_path / "0123456789abcdef.cubin").write_bytes(bytes(500_000))
    (tmp_path / "mine.cubin").touch()
    assert "1 file, 0.5 MB" in run_command("cache", FATWOOD_CACHE_DIR=str(tmp_path)).stdout
    assert "removed 1 file" in run_command("cache", "clear", FATWOOD_CACHE_DIR=str(tmp_path)).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["mine.cubin"]
