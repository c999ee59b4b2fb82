"""What the extension shares with Python: its constants, and records with named fields."""

import ast
import enum
import os
from pathlib import Path

import pytest
import torch

from fatwood import _core
from fatwood._bridge import encoding
from fatwood._system import cache

PACKAGE = Path(__file__).parents[1] / "python/fatwood"
STUB = ast.parse((PACKAGE / "_core.pyi").read_text()).body
CONSTANTS = {name for name in vars(_core) if name.isupper()}
ENUMS = {name: value for name, value in vars(_core).items() if isinstance(value, enum.EnumMeta)}


def members_of(definition):
    return [line.targets[0].id for line in definition.body if isinstance(line, ast.Assign)]


def test_the_stub_names_what_the_extension_has():
    assert {
        line.target.id for line in STUB if isinstance(line, ast.AnnAssign) and not line.value
    } == CONSTANTS
    functions = {name for name, value in vars(_core).items() if type(value) is type(_core.run)}
    assert {line.name for line in STUB if isinstance(line, ast.FunctionDef)} == functions
    stubbed = {line.name: set(members_of(line)) for line in STUB if isinstance(line, ast.ClassDef)}
    assert {name: members for name, members in stubbed.items() if members} == {
        name: set(kind.__members__) for name, kind in ENUMS.items()
    }


def test_python_defines_no_constant_of_the_extension_again():
    """An enumeration whose members are ints has no use but to be passed to C, so it belongs there."""
    offences = []
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and "IntEnum" in " ".join(map(ast.unparse, node.bases)):
                offences.append(f"{path.name}: {node.name}")
            elif isinstance(node, ast.Assign | ast.AnnAssign) and not node.col_offset and node.value:
                names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name) and type(x.ctx) is ast.Store}
                if names & CONSTANTS and "_core." not in ast.unparse(node.value):
                    offences.append(f"{path.name}: {names}")
    assert offences == []


def test_the_numbers_of_types_and_devices_name_those_of_pytorch():
    short = dict(zip(encoding.DTYPES, _core.SHORT_DTYPE_NAMES, strict=True))
    assert (short[torch.bfloat16], short[torch.uint8], short[torch.float64]) == ("bf16", "u8", "f64")
    assert _core.OPAQUE_DTYPE not in encoding.DTYPE_NUMBERS.values()
    assert encoding.DEVICES[_core.CPU_DEVICE] == torch.device("cpu")
    assert torch.device("cuda", 7) in encoding.DEVICE_NUMBERS


def test_philox_gives_the_published_words():
    """Of Random123's known answers for ten rounds, the one whose key and counter are zero."""
    assert [_core.philox_word(0, 0, n) for n in range(4)] == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("fields", [{}, {"outputs": []}])
def test_a_missing_field_raises(fields):
    session = _core.session(True, False, encoding.DTYPE_NUMBERS[torch.float32], False, False)
    with pytest.raises((TypeError, KeyError), match="disabled"):
        _core.compile(session, **fields)


def test_the_folder_of_the_cache_follows_the_environment(monkeypatch):
    places = {"FATWOOD_CACHE_DIR": "/a", "XDG_CACHE_HOME": "/b", "HOME": os.fsdecode(b"/\xff")}
    for name, place in places.items():
        monkeypatch.setenv(name, place)
    for name, ending in zip(places, ("", "fatwood", ".cache/fatwood"), strict=True):
        assert cache.directory() == Path(places[name], ending)
        monkeypatch.setenv(name, "")


@pytest.mark.parametrize(
    ("ending", "is_entry"), [(".cubin", True), (".cubin.a1B2c3", True), (".cubin.old", False), ("", False)]
)
def test_the_cache_owns_only_its_own_files(ending, is_entry):
    assert _core.is_cache_entry(f"0123456789abcdef{ending}".encode()) is is_entry
