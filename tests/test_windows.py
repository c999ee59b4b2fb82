"""The wheel on Windows: its files, paths in any script, CUDA's DLLs, and a frozen app.

`make test-windows` runs these under Wine, with NVIDIA's wheels installed.
"""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path
from unittest import mock

import numpy
import pytest
import torch

import fatwood
from fatwood._system import cache, nvidia, platforms
from fatwood.freezing.libraries import SOURCE_READERS
from support import run_command, run_python

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="this is not Windows")

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fatwood.__file__).parent
PACKAGES = Path(sysconfig.get_path("purelib"))
EXPORTED_ON_LINUX = ROOT / "tests/formats/version-1.fw"
GPT2 = os.environ.get("FATWOOD_TEST_GPT2", "openai-community/gpt2")  # Or a folder that holds it.

COMPILE_FOR_CUDA = """
import torch, fatwood
from fatwood._bridge import encoding
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from support import trace

graph = trace(lambda x: [(x @ x).softmax(1), x.cumsum(0)], [torch.ones(64, 64, dtype=torch.bfloat16)])
encoding.DEVICE_NUMBERS[torch.device("cpu")] = 1
compile_graph(graph, Options(fallback=False))
print(fatwood.stats().kernels, fatwood.stats().cache_hits)
"""

APP = """
import torch, fatwood

model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU())
for compiled in (fatwood.compile(model, strict=True), torch.compile(model, backend="fatwood")):
    runs = fatwood.stats().runs
    for x in torch.randn(3, 5, 8):
        torch.testing.assert_close(compiled(x), model(x))
    assert fatwood.stats().runs > runs and not fatwood.stats().fallbacks
print("Both ran as compiled plans.")
"""

PRINTS_IN_A_CONTEXT = """
import contextlib, torch, fatwood

def function(x):
    with contextlib.ExitStack() as stack:
        stack.callback(print, "This cannot be replayed.")
    return x + 1

assert ".zip" in contextlib.__file__
fatwood.compile(function, strict=True)(torch.ones(3))
"""


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "松 明 の フォルダ").mkdir()
    return path


def output_of(done):
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run(*command, **how):
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **how)


def read_image(path):
    import pefile

    image = pefile.PE(path, fast_load=True)
    image.parse_data_directories([0, 1])  # Its exports and its imports.
    return image


def exports_of(path):
    return {symbol.name.decode() for symbol in read_image(path).DIRECTORY_ENTRY_EXPORT.symbols}


def functions_in(header):
    names = set(re.findall(r"\bX\([^,()]+,\s+(\w+),\s+\\?\s*\(", (ROOT / "src/cuda" / header).read_text()))
    assert len(names) > 8
    return names


@pytest.mark.parametrize("path", ["_core.pyd", "c/bin/fatwood.dll"])
def test_a_library_needs_only_the_system_and_python(path):
    needed = {entry.dll.decode().lower() for entry in read_image(PACKAGE / path).DIRECTORY_ENTRY_IMPORT}
    assert all(re.match(r"(api-ms-win-crt-.*|kernel32|advapi32|bcrypt|python3)\.dll", n) for n in needed), (
        needed
    )


def test_the_c_library_exports_its_header_and_takes_utf8(folder):
    public = re.findall(r"^FW_PUBLIC .*?(fw_\w+)\(", (PACKAGE / "c/include/fatwood.h").read_text(), re.M)
    assert {name for name in exports_of(PACKAGE / "c/bin/fatwood.dll") if name.startswith("fw_")} == set(
        public
    )
    library = ctypes.CDLL(str(PACKAGE / "c/bin/fatwood.dll"))
    library.fw_model_load.restype = ctypes.c_void_p
    path = shutil.copy(EXPORTED_ON_LINUX, folder)
    model = ctypes.c_void_p(library.fw_model_load(path.encode(), None, None))
    assert model and library.fw_model_input_count(model) == 2
    library.fw_model_free(model)


def test_a_model_from_linux_runs_in_a_folder_of_any_script(folder):
    program = shutil.copy(shutil.which("fatwood-run"), folder)
    model = shutil.copy(EXPORTED_ON_LINUX, folder / "模 型.fw")
    sample = numpy.load(EXPORTED_ON_LINUX.with_suffix(".npz"))
    numpy.save(folder / "入力.npy", sample["x"])
    numpy.save(folder / "番号.npy", sample["ids"])
    output_of(run(program, model, "--input", "入力.npy", "番号.npy", "--output", "結 果.npy", cwd=folder))
    numpy.testing.assert_allclose(numpy.load(folder / "結 果.npy"), sample["output0"], rtol=1e-4, atol=1e-5)
    assert "無い.fw" in run(program, "無い.fw").stderr


def test_export_and_load_take_such_a_path(folder):
    model, x = torch.nn.Linear(4, 3), torch.randn(2, 4)
    fatwood.export(model, (x,), folder / "模型.fw")
    torch.testing.assert_close(torch.from_numpy(fatwood.load(folder / "模型.fw")(x)), model(x))


def test_doctor_and_explain_work_there(folder):
    assert "Fatwood works." in output_of(run_command("doctor", FATWOOD_CACHE_DIR=str(folder)))
    (folder / "台本.py").write_text(APP + "# 松明\n", encoding="utf-8")
    output_of(run_command("explain", "台本.py", cwd=folder))
    assert "台本.py" in (folder / "fatwood-report.html").read_text(encoding="utf-8")


def test_a_folder_that_may_not_be_written_is_tried_only_once(folder):
    """Wine grants its superuser everything, so the refusals are mocked. A second try finds none left."""
    report = fatwood.explain(torch.sin, torch.ones(3))

    def denied(function):
        return mock.patch(function, side_effect=[PermissionError(13, "Access is denied")])

    with denied("os.open"), denied("os.mkdir"), pytest.raises(PermissionError):
        report.save(folder / "page.html")
    with denied("os.open"):
        assert "Access is denied" in cache.problem()


def test_the_functions_of_the_system_that_are_harmless_elsewhere_are_replayed():
    def function(x):
        return x * len(os.fspath(ROOT.anchor)) + os.getpid()

    compiled, x = fatwood.compile(function, strict=True), torch.ones(3)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), function(x))
    assert fatwood.stats().runs == 2


def test_a_standard_library_in_an_archive_is_not_taken_for_the_users_code(folder):
    """That is how python.org's embeddable package has it, which portable apps ship."""
    with zipfile.PyZipFile(folder / "python.zip", "w") as archive:
        for name in ("contextlib.py", "functools.py"):
            archive.writepy(Path(sysconfig.get_path("stdlib"), name))
    done = run_python("-c", PRINTS_IN_A_CONTEXT, PYTHONPATH=str(folder / "python.zip"))
    assert re.search(r"^\S*Error: .*<string>:5", done.stderr, re.M), done.stderr


@pytest.mark.parametrize("version", [12, 13])
@pytest.mark.parametrize(("library", "header"), [("nvrtc", "nvrtc.h"), ("cublasLt", "routines/cublas.h")])
def test_nvidias_dlls_have_the_names_and_functions_that_fatwood_asks_for(library, header, version):
    path = nvidia.library(library, version, [PACKAGES])
    assert functions_in(header) <= exports_of(path)
    assert Path(path).name.encode() in (PACKAGE / "c/bin/fatwood.dll").read_bytes()


@pytest.mark.parametrize("wheel", ["cuda_runtime", "cu13"])
def test_the_drivers_import_library_has_them_too(wheel):
    """The driver itself comes in no wheel."""
    archive = (PACKAGES / "nvidia" / wheel / "lib/x64/cuda.lib").read_bytes()
    assert {name for name in functions_in("driver.h") if f"\0{name}\0".encode() not in archive} == set()
    driver = platforms.CUDA_DRIVER.encode()
    assert driver in archive and driver in (PACKAGE / "c/bin/fatwood.dll").read_bytes()


@pytest.mark.parametrize("version", [12, 13])
def test_nvrtc_compiles_kernels_and_the_cache_keeps_them(version, folder):
    variables = {
        "FATWOOD_NVRTC": nvidia.library("nvrtc", version, [PACKAGES]),
        "FATWOOD_CUDA_OFFLINE": "86",
        "FATWOOD_CACHE_DIR": str(folder),
    }
    first, second = (
        list(map(int, output_of(run_python("-c", COMPILE_FOR_CUDA, cwd=ROOT / "tests", **variables)).split()))
        for _ in range(2)
    )
    assert first[0] and not first[1] and second[1]
    assert any(b"\x7fELF" in path.read_bytes() for path in folder.glob("*.cubin"))


def test_pretrained_gpt2_generates_eagers_text():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT2)
    inputs = {**tokenizer("The quickest way to light a fire is", return_tensors="pt"), "max_new_tokens": 24}
    found = fatwood.compile(model).generate(**inputs)
    assert tokenizer.decode(found[0]) == tokenizer.decode(model.generate(**inputs)[0])
    assert fatwood.stats().runs >= 20 and not fatwood.stats().fallbacks


def test_an_app_that_pyinstaller_froze_runs_compiled_plans(folder):
    wine_needs = Path(__file__).with_name("wine") / "sitecustomize.py"
    (folder / "app.py").write_text(APP)
    # PyInstaller would read all that the other tests need, since PyTorch and Fatwood can import it.
    unused = [f"--exclude-module={name}" for name in SOURCE_READERS.keys() - {"fatwood", "torch"}]
    output_of(run_python("-m", "PyInstaller", "--runtime-hook", wine_needs, *unused, "app.py", cwd=folder))
    (folder / "app.py").unlink()
    assert "Both ran" in output_of(run(folder / "dist/app/app.exe", env=os.environ | {"PATH": ""}))
