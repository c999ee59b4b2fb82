"""The layering of the C sources, and where routines are named."""

import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "src"

# Each folder may include itself and those of earlier layers.
LAYERS = [["base"], ["shape"], ["graph"], ["aten"], ["passes"], ["kernel"], ["plan"], ["cpu", "cuda"]]
LAYERS += [["runtime"], ["artifact"], ["python"]]
DEPTHS = {folder: depth for depth, layer in enumerate(LAYERS) for folder in layer}


def test_every_folder_has_a_layer():
    assert {path.name for path in SOURCE.iterdir()} == set(DEPTHS)


@pytest.mark.parametrize("folder", DEPTHS)
def test_a_folder_includes_only_earlier_layers(folder):
    allowed = {folder} | {other for other, depth in DEPTHS.items() if depth < DEPTHS[folder]}
    offences = [
        f"{path.relative_to(SOURCE)} includes {included}"
        for path in (SOURCE / folder).rglob("*.[ch]")
        for included in re.findall(r'^#include "(.*)"', path.read_text(), re.MULTILINE)
        if included.split("/")[0] not in allowed
    ]
    assert offences == []


def test_lowering_never_tests_a_device():
    """It reads what eager means from eager.c, and leaves the choice of a kernel to the targets."""
    test = re.compile(r"FW_CPU|l->device *(==|!=|[<>?])|(!|if \()l->device|fw_traits|fw_decide_le")
    testers = [path.name for path in (SOURCE / "aten").rglob("*.[ch]") if test.search(path.read_text())]
    assert testers == ["eager.c"]


def test_only_the_extension_knows_python():
    users = {path for path in SOURCE.rglob("*.[ch]") if "<Python.h>" in path.read_text()}
    assert {path.parent for path in users} == {SOURCE / "python"}


def test_only_os_knows_the_system():
    """The rest includes only the headers of C11, of the processor, and Fatwood's and Python's."""
    standard = (
        "ctype errno float inttypes limits math setjmp stdalign stdarg stdatomic stdbool stddef stdint stdio "
        "stdlib string arm_neon cpuid immintrin fatwood Python"
    )
    foreign = re.compile(rf"_WIN32|__APPLE__|__linux__|#include <(?!({'|'.join(standard.split())})\.h>)")
    paths = [*SOURCE.rglob("*.[ch]"), *SOURCE.parent.glob("tools/*.[ch]")]
    users = {path for path in paths if foreign.search(path.read_text())}
    assert {path for path in users if path.parent != SOURCE / "base/os"} == {SOURCE / "base/os.h"}


ROUTINES = re.findall(r"X\((\w+), (\w+), .*, (YES|NO), (YES|NO)\)", (SOURCE / "graph/ops.h").read_text())

# Outside the routines' own folders and the lowerings, only code that is about a routine may name it.
ABOUT_ROUTINES = {
    "graph/matmul_group.c": {"convolve", "grouped", "matmul", "quantized", "skinny"},
    "passes/chunk_logits.c": {"matmul"},
    "passes/decompose_gathered.c": {"matmul"},
    "passes/decompose_matvec.c": {"matmul"},
    "passes/find_attention.c": {"attention", "matmul"},
    "passes/find_skinny.c": {"matmul", "quantized", "skinny"},
    "passes/freeze.c": {"pack"},
    "passes/fuse_epilogues.c": {"matmul"},
    "passes/gelu.c": {"matmul"},
    "passes/inline_scores.c": {"attention", "flex_attention"},
    "passes/mark_compared.c": {"matmul"},
    "passes/merge_low_rank.c": {"matmul"},
    "passes/narrow_attention.c": {"flex_attention"},
    "passes/narrow_matmuls.c": {"matmul"},
    # What a graph must hold for a pass to be worth running.
    "passes/passes.c": {"attention", "convolve", "flex_attention", "grouped", "matmul", "quantized"},
    "passes/sort_scatters.c": {"buckets"},
    "passes/split_depth.c": {"matmul"},
    "passes/split_halves.c": {"grouped", "matmul"},
    "passes/tile_convolutions.c": {"convolve"},
    "plan/overlaps.c": {"matmul"},
    "runtime/compile.c": {"quantized"},  # It counts them for `fatwood.stats`.
}


def routines_named_in(path):
    """By their operators, their definitions, or the headers that hold their flags and builders."""
    text = path.read_text()
    return {
        name
        for op, name, *_ in ROUTINES
        if re.search(rf'\bFW_OP_{op}\b|\bfw_{name}_definition\b|"graph/routines/{name}\.h"', text)
    }


def test_generic_code_names_no_routine():
    paths = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.[ch]")]
    generic = [path for path in paths if path.parts[0] != "aten" and path.parts[1] != "routines"]
    found = {path.as_posix(): names for path in generic if (names := routines_named_in(SOURCE / path))}
    assert found == ABOUT_ROUTINES


def test_a_routine_has_a_file_and_one_for_each_kernel():
    assert {name for _, name, *_ in ROUTINES} == {path.stem for path in SOURCE.glob("graph/routines/*.c")}
    for _, name, *columns in ROUTINES:
        for target, column in zip(("cpu", "cuda"), columns, strict=True):
            path = SOURCE / target / "routines" / f"{name}.c"
            assert (path.exists() and f"fw_{name}_on_{target} =" in path.read_text()) == (column == "YES"), (
                path
            )
