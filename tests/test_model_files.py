"""Exported files, sound and not, under `fatwood.load`, `fatwood-run` and the C library."""

import os
import re
import shutil
import struct
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
import transformers
import xxhash
from elftools.elf.elffile import ELFFile
from numpy.lib.format import write_array

import fatwood
from support import on_each_device

ROOT = Path(__file__).parents[1]
VERSION_1 = ROOT / "tests/formats/version-1.fw"
SAMPLE = dict(numpy.load(VERSION_1.with_suffix(".npz")))
X, IDS = SAMPLE["x"], SAMPLE["ids"]


def run(*words, status=0, **settings):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, check=False, **settings)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@on_each_device
def test_a_file_of_version_1_opens_and_gives_what_eager_gave(device):
    """It has every kind of node that the version allows. Never write it anew."""
    model = fatwood.load(VERSION_1, device=device)
    for n, found in enumerate(model(X.copy(), IDS)[:-1]):
        numpy.testing.assert_allclose(found, SAMPLE[f"output{n}"], rtol=1e-4, atol=1e-5)


def test_a_file_with_int8_opens_and_rounds_its_rows():
    """Its sample is eager's result for rounded rows, which differs by 0.6% from that for the given ones."""
    path = VERSION_1.with_stem("version-1-int8")
    sample = dict(numpy.load(path.with_suffix(".npz")))
    error = fatwood.load(path)(sample["x"]) - sample["output"]
    assert numpy.linalg.norm(error) < 5e-4 * numpy.linalg.norm(sample["output"])


def refusal_of(data, path):
    path.write_bytes(data)
    with pytest.raises((ValueError, fatwood.UnsupportedError)) as raised:
        fatwood.load(path)
    assert path.name in str(raised.value)
    return str(raised.value)


def test_a_damaged_file_is_refused_with_its_cause(tmp_path):
    data, path = VERSION_1.read_bytes(), tmp_path / "damaged.fw"
    for length in [*range(80), *range(80, len(data), 997), len(data) - 1]:
        assert "truncated" in refusal_of(data[:length], path)
    for place in [*range(16, 80), *range(80, len(data), 101)]:
        assert "corrupted" in refusal_of(data[:place] + bytes([data[place] ^ 4]) + data[place + 1 :], path)
    assert "corrupted" in refusal_of(data + b"\n", path)
    assert "not a Fatwood model" in refusal_of(b"PK\3\4" + data, path)
    assert "format version 2" in refusal_of(data[:8] + struct.pack("<Q", 2) + data[16:], path)
    with pytest.raises(FileNotFoundError):
        fatwood.load(tmp_path / "absent")
    with pytest.raises(OSError, match="not a regular file"):
        fatwood.load(tmp_path)
    with pytest.raises(ValueError, match="cpu, cuda or cuda:N, not tpu"):
        fatwood.load(VERSION_1, device="tpu")


def written_by_the_specification(graph, interface, data=b"", claimed=None):
    sections = [graph.encode(), interface.encode(), data]
    header = b"\x89FATWOOD" + struct.pack("<Q", 1)
    for section in sections:
        pieces = enumerate(section[n : n + 2**20] for n in range(0, len(section), 2**20))
        total = sum(xxhash.xxh64_intdigest(piece, seed) for seed, piece in pieces) % 2**64
        header += struct.pack("<QQ", claimed or len(section), total)
    start = header + struct.pack("<Q", xxhash.xxh64_intdigest(header)) + sections[0] + sections[1]
    return start + bytes(-len(start) % 256) + data


def test_a_file_that_is_written_by_the_specification_stays_inside_its_buffers(tmp_path):
    graph = "w = input 0 : f32[300000]\nv = view(w) [1000000*i0 - 999993] : f32[3]\np = pin(v)\noutput p\n"
    interface, data = 'weight "w" at 0\noutput "o"\n', numpy.arange(300000, dtype="f4").tobytes()
    (path := tmp_path / "model.fw").write_bytes(written_by_the_specification(graph, interface, data))
    assert fatwood.load(path)().tolist() == [0, 7, 299999]
    for cause, parts in {
        "outside the data": (graph, interface.replace("at 0", "at 4"), data),
        "past the limit of 1099511627776": (
            graph.replace("f32[3]", "f32[3, 1099511627776]"),
            interface,
            data,
        ),
        "past the limit of 64 MiB": (graph, interface, data, 2**40),
        "does not allow": (graph.replace("p = pin(v)", "c = call() id 7\np = pin(v)"), interface, data),
    }.items():
        assert cause in refusal_of(written_by_the_specification(*parts), path)


def test_a_file_holds_no_epilogue_but_a_bias(tmp_path):
    """Each target makes its own groups when it loads a file, and could not run another's."""

    def file_with(matmul):
        graph = "x = input 0 : f32[1, 2, 2]\nb = input 1 : f32[2]\n"
        graph += f"m = {matmul} : f32[1, 2, 2]\np = pin(m)\noutput p\n"
        return written_by_the_specification(graph, 'input "x"\ninput "b"\noutput "o"\n')

    (path := tmp_path / "model.fw").write_bytes(file_with("matmul(x, x, b)"))
    x, bias = numpy.ones((1, 2, 2), "f4"), numpy.array([1, 2], "f4")
    assert fatwood.load(path)(x, bias).tolist() == [[[3, 4], [3, 4]]]
    for fused in ("matmul(x, x) gelu", "matmul(x, x) times 2", "matmul(x, x, x)", "matmul(x, x, b, x)"):
        assert "does not allow" in refusal_of(file_with(fused), path)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize(("order", "ending"), [("C", "<"), ("F", "<"), ("C", ">"), ("F", ">")])
def test_the_runner_reads_arrays_as_numpy_writes_them(version, order, ending, tmp_path):
    for name, array in (("x", X), ("ids", IDS)):
        with (tmp_path / f"{name}.npy").open("wb") as file:
            write_array(file, array.astype(array.dtype.newbyteorder(ending), order), (version, 0))
    run("fatwood-run", VERSION_1, "--input", "x.npy", "--input=ids.npy", "--output", "a b", "c", cwd=tmp_path)
    numpy.testing.assert_allclose(numpy.load(tmp_path / "a b"), SAMPLE["output0"], rtol=1e-4, atol=1e-5)


def test_the_runner_explains_itself_and_keeps_an_earlier_output(tmp_path):
    numpy.save(tmp_path / "ids.npy", IDS)
    numpy.save(tmp_path / "doubles.npy", X.astype("f8"))
    numpy.save(tmp_path / "objects.npy", numpy.array([None]))
    (tmp_path / "short.npy").write_bytes((tmp_path / "doubles.npy").read_bytes()[:-1])
    (tmp_path / "out.npy").write_text("earlier")
    for given, message in {
        "doubles.npy": "x is expected to be float32[s0, 8], and is float64",
        "objects.npy": "objects.npy: its dtype '|O'",
        "short.npy": "short.npy: it is truncated",
        "absent.npy": "absent.npy: it cannot be read: No such file",
        VERSION_1.with_suffix(".npz"): "an archive such as .npz",
    }.items():
        words = ("--input", given, "ids.npy", "--output", "out.npy")
        assert message in run("fatwood-run", VERSION_1, *words, status=1, cwd=tmp_path)
    assert (tmp_path / "out.npy").read_text() == "earlier"
    assert "input ids: int64[s0]" in run("fatwood-run", "--info", VERSION_1)
    assert re.search(r"median [\d.]+ ms", run("fatwood-run", VERSION_1, "--bench", "--threads", "1"))
    assert "there is no option --fast" in run("fatwood-run", VERSION_1, "--fast", status=2)
    assert "--device needs a value" in run("fatwood-run", VERSION_1, "--device", status=2)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Optimizing takes three times as long, and `fatwood-run` and the extension have the same code."""
    prefix = tmp_path_factory.mktemp("prefix")
    run("make", "library", f"PREFIX={prefix}", "BUILD_TYPE=Debug", cwd=ROOT)
    return prefix


def elf_facts(path):
    with path.open("rb") as file:
        elf = ELFFile(file)
        needed = {tag.needed for tag in elf.get_section_by_name(".dynamic").iter_tags("DT_NEEDED")}
        symbols = elf.get_section_by_name(".dynsym").iter_symbols()
        return needed, {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def test_the_library_exports_its_header_and_the_runner_is_small(prefix):
    declared = set(
        re.findall(r"^FW_PUBLIC .*?(fw_\w+)\(", (prefix / "include/fatwood.h").read_text(), re.MULTILINE)
    )
    (shared,), (static,) = prefix.glob("lib*/libfatwood.so"), prefix.glob("lib*/libfatwood.a")
    assert elf_facts(shared)[1] == declared
    names = re.findall(
        r"^\w+ [A-Z] (\S+)", run("nm", "--extern-only", "--defined-only", static), re.MULTILINE
    )
    assert {name[:3] for name in names} == {"fw_"}
    runners = prefix / "bin/fatwood-run", Path(shutil.which("fatwood-run"))
    assert all(runner.stat().st_size < 3e6 for runner in runners)
    for path in (shared, *runners):
        assert all(re.match(r"lib(c|m|dl|pthread)\.so|ld-linux", name) for name in elf_facts(path)[0])


def linked_by_cmake(source, prefix, folder):
    names = ("fatwood", "fatwood_static")
    (folder / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\nproject(user C)\nfind_package(fatwood 0.1 REQUIRED)\n"
        + "".join(
            f'add_executable({name} "{source}")\ntarget_link_libraries({name} fatwood::{name})\n'
            for name in names
        )
    )
    run("cmake", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}", ".", cwd=folder)
    run("cmake", "--build", ".", cwd=folder)
    return names


def linked_by_pkg_config(source, prefix, folder):
    (library,) = prefix.glob("lib*")
    environment = os.environ | {"PKG_CONFIG_PATH": f"{library}/pkgconfig"}
    flags = [
        *run("pkg-config", "--cflags", "--libs", "fatwood", env=environment).split(),
        f"-Wl,-rpath,{library}",
    ]
    run("cc", "-std=c11", "-Wall", "-Werror", source, *flags, "-o", "configured", cwd=folder)
    return ["configured"]


@pytest.mark.parametrize(
    "link",
    [linked_by_cmake, pytest.param(linked_by_pkg_config, marks=pytest.mark.needs_program("pkg-config"))],
)
def test_the_c_example_generates_eagers_tokens_however_it_is_linked(link, prefix, tmp_path):
    source = ROOT / "examples/c/generate.c"
    programs = link(source, prefix, tmp_path)

    config = transformers.GPT2Config(n_embd=64, n_layer=2, n_head=2, vocab_size=500, initializer_range=0.3)
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = model.generate(torch.tensor([[5, 9, 7]]), max_length=20, do_sample=False, pad_token_id=0)[
        0
    ].tolist()
    fatwood.export_generator(model, tmp_path / "gpt2.fw", max_length=24)
    assert len(set(expected)) > 6
    for program in programs:
        text = run(tmp_path / program, "gpt2.fw", "none", "cpu", 17, 5, 9, 7, cwd=tmp_path)
        assert list(map(int, text.split()[:20])) == expected
