"""The layering of the C sources."""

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
