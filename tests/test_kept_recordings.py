"""A recording that is kept on disk serves a later start, and only if the program is still the same."""

import dataclasses
import functools
import json
import logging
import os
import sys
import types
import zlib
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import fatwood
from fatwood._capture.kept import NotKeptError, codec, formulas, store, texts
from fatwood._system import cache
from support import on_each_device, run_python

pytestmark = pytest.mark.skipif(sys.version_info >= (3, 13), reason="no recording is kept")

PROGRAM = """
import dataclasses, enum, functools, os, torch

class Sign(enum.Enum):
    PLUS = 1

@dataclasses.dataclass
class Result:
    value: torch.Tensor
    rows: int
    extra: float = dataclasses.field(default=0.5, metadata={"gain": 2})

class Base(torch.nn.Module):
    gain = 3

    @property
    def bias(self):
        return 0.25

class Other(torch.nn.Module):
    pass

def scaler(factor):
    return lambda x, offset=1: x * factor + offset

@functools.cache
def setting():
    return True

scale, NAMES, LIMIT = scaler(2), {"a", "b"}, 100
setting()

class Model(Base):
    def __init__(self):
        super().__init__()
        self.linear, self.act, self.sign = torch.nn.Linear(4, 4), torch.tanh, Sign.PLUS

    def forward(self, x):
        y = self.act(scale(self.linear(x))) * self.gain + self.bias * self.sign.value
        y = y * dataclasses.fields(Result)[2].metadata["gain"] + torch.tensor([1.0, 2.0, 3.0, 4.0])
        if "a" in NAMES and setting() and not isinstance(self, Other) and x.shape[0] < LIMIT:
            y = y[: x.shape[0] // 2 + 1] + float(os.environ.get("SHIFT", 0))
        return Result(y, x.shape[0] * 3)
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("FATWOOD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(store, "FEWEST_NODES", 0)


def start(source, sizes=(5, 7, 9), **options):
    """As a new process would run it, with objects of its own. Returns the totals."""
    fatwood.reset()
    program = types.ModuleType("program")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "program", program)
        patch.setattr(store, "_attempts", {})
        exec(compile(source, "program.py", "exec"), vars(program))
        model = program.Model().requires_grad_(False)
        compiled = fatwood.compile(model, **options)
        for size in sizes:
            x = torch.randn(size, 4)
            found, expected = compiled(x), model(x)
            assert type(found) is type(expected)
            assert_close(*(vars(y) if dataclasses.is_dataclass(y) else y for y in (found, expected)))
    return fatwood.stats()


def with_forward(*lines, before=""):
    body = "".join(f"        {line}\n" for line in lines)
    return (
        f"import functools, torch\n{before}\nclass Model(torch.nn.Module):\n    def forward(self, x):\n{body}"
    )


def test_a_second_start_records_nothing():
    assert start(PROGRAM).recordings == 2
    stats = start(PROGRAM, (12, 3, 40))
    assert (stats.recordings, stats.restored_recordings, stats.runs) == (0, 1, 3)


def test_a_builtin_that_was_replaced_before_the_import_is_noticed(monkeypatch):
    def shifted(number, *digits, original=round):
        return original(number, *digits) + (number == 2.25)

    source = with_forward("return x * round(2.25)")
    start(source)
    assert start(source).restored_recordings == 1
    known = [shifted if value is round else value for value in codec.KNOWN]
    monkeypatch.setattr(codec, "KNOWN", known)
    monkeypatch.setattr(codec, "KNOWN_PLACES", {id(value): n for n, value in enumerate(known)})
    monkeypatch.setattr("builtins.round", shifted)
    assert not start(source).restored_recordings


def test_a_size_that_breaks_what_was_assumed_is_recorded():
    start(PROGRAM)
    stats = start(PROGRAM, (12, 120, 1))
    assert (stats.recordings, stats.restored_recordings) == (2, 1)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("x * factor", "x / factor"),
        ("scaler(2)", "scaler(4)"),
        ("offset=1", "offset=2"),
        ("gain = 3", "gain = 4"),
        ("return 0.25", "return 0.75"),
        ("torch.tanh", "torch.sinh"),
        ("PLUS = 1", "PLUS = 2"),
        ('"gain": 2', '"gain": 3'),
        ("default=0.5", "default=1.5"),
        ("Model(Base)", "Model(Base, Other)"),
        ('{"a", "b"}', '{"c", "b"}'),
        ("return True", "return False"),
        ('LIMIT = scaler(2), {"a", "b"}, 100', 'LIMIT = scaler(2), {"a", "b"}, 6'),
        ("[1.0, 2.0,", "[1.5, 2.0,"),
    ],
)
def test_a_changed_program_is_recorded_again(old, new):
    start(PROGRAM)
    assert old in PROGRAM
    assert (len(cache.entries()), start(PROGRAM.replace(old, new)).restored_recordings) == (1, 0)


def test_a_changed_variable_of_the_environment_is_noticed(monkeypatch):
    start(PROGRAM)
    monkeypatch.setenv("SHIFT", "2")
    assert start(PROGRAM).restored_recordings == 0


@pytest.mark.parametrize(
    ("before", "line"),
    [
        ("NAMES = {'a', 'bb'}", "return torch.stack([x * len(name) for name in NAMES])"),
        ("", "return x * len([*set(['a', 'bb'])][0])"),
        ("", "return x * len({'a', 'bb'}.pop())"),
        ("NAMES = frozenset(['a', 'bb'])", "return x * len(next(iter(dict.fromkeys(NAMES))))"),
        ("class Names(set): pass", "return x * len(tuple(Names(['a', 'bb']))[0])"),
        ("", "return x * (hash('a') % 7)"),
        ("", "return x * (id(self) % 7)"),
        ("", "table = {}; table[id(self)] = 1; return x * 2, list(table)"),
        ("A, B = [], []", "t = {}; t[id(A)] = 1; t[id(B)] = 2; return x * t[sorted(t)[0]]"),
        ("gain = functools.lru_cache(maxsize=4)(lambda: 2); gain()", "return x * gain()"),
        (
            "import warnings; warnings.filterwarnings('ignore', 'a remark')",
            "warnings.warn('a remark'); return x * 2",
        ),
    ],
)
def test_what_another_process_could_not_check_is_not_kept(before, line):
    assert start(with_forward(line, before=before)).runs == 1
    assert cache.entries() == []


def test_an_address_may_serve_as_a_key():
    source = with_forward("table = {}", "table[id(self)] = 2", "return x * table.get(id(self))")
    start(source)
    assert start(source).recordings == 0


def test_a_custom_operator_is_not_kept():
    @torch.library.custom_op("kept::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    assert start(with_forward("return torch.ops.kept.double(x)")).runs == 1
    assert cache.entries() == []


def test_no_string_of_the_programs_is_written(monkeypatch):
    secret = "hf_" + "Xy7" * 12
    monkeypatch.setenv("SECRET_TOKEN", secret)
    before = f"import os\nTABLE, BOTH = {{{secret!r}: 1, 'a b': {secret.encode()!r}}}, {{{secret!r}, 'b'}}\n"
    before += f"def size(text={secret!r}): return len(text)"
    source = with_forward(
        "return x * size() * len(TABLE) * len(BOTH) * size(os.environ['SECRET_TOKEN'])", before=before
    )
    with mock.patch.object(cache, "write", wraps=cache.write) as write:
        start(source)
    text = zlib.decompress(write.call_args.args[1]).decode()
    assert ("Xy7" in text, b"Xy7".hex() in text, start(source).restored_recordings) == (False, False, 1)
    assert start(source.replace("'a b'", "'a c'")).restored_recordings == 0
    with mock.patch.object(cache, "write") as write:
        start(with_forward(f"return x * 2, {{{secret!r}: 1}}"))
    assert not write.called


def test_it_can_be_turned_off(monkeypatch):
    start(PROGRAM)
    assert start(PROGRAM, verify=True).restored_recordings == 0
    monkeypatch.setenv("FATWOOD_KEEP_RECORDINGS", "0")
    assert start(PROGRAM).restored_recordings == 0


def flip_a_bit(path):
    contents = bytearray(path.read_bytes())
    contents[len(contents) // 2] ^= 1
    path.write_bytes(contents)


@pytest.mark.parametrize(
    "damage",
    [
        flip_a_bit,
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        pytest.param(
            lambda path: path.chmod(0o666), marks=pytest.mark.skipif(os.name == "nt", reason="a mode")
        ),
    ],
)
def test_a_damaged_file_is_replaced(damage):
    start(PROGRAM)
    damage(*cache.entries())
    assert [start(PROGRAM).restored_recordings for _ in range(2)] == [0, 1]


def test_a_cache_that_cannot_be_written_does_no_harm(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FATWOOD_CACHE_DIR", str(tmp_path / "file" / "folder"))
    assert start(PROGRAM).runs == 1


def test_entries_that_make_no_sense_are_a_miss(caplog):
    start(PROGRAM)
    nonsense = zlib.compress(json.dumps([None, 1, ["node", 1]]).encode())
    with mock.patch.object(cache, "read", lambda _: nonsense), caplog.at_level(logging.DEBUG, "fatwood"):
        assert start(PROGRAM).restored_recordings == 0
    assert "is not used" in caplog.text


def test_a_file_can_name_no_function_to_call():
    found = [
        None,
        "NAME",
        "os:getcwd",
        ["step", 1, 0, 2],
        texts.digest(f"{os.name}.getcwd"),
        ["object", 3, 4],
    ]
    assert codec.decode([*found, ["tuple", 5]], None) is os.getcwd
    with pytest.raises(NotKeptError):
        codec.decode([*found, ["tuple"], ["dict"], ["partial", 5, 6, 7]], None)
    with pytest.raises(NotKeptError):
        formulas.to_function(("Name", ("id", "__import__"), ("ctx", ("Load",))), {})


def chat_twice(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 64}
    counts = []
    for lengths in ((20, 23, 25), (31, 90)):
        fatwood.reset()
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(num_hidden_layers=1, **sizes))
        model = model.to(device).eval()
        generate = functools.partial(fatwood.compile(model).generate, min_new_tokens=6, max_new_tokens=6)
        with mock.patch.object(store, "_attempts", {}):
            for length in lengths:
                prompt = torch.randint(3, 64, (1, length), device=device)
                assert_close(generate(prompt), model.generate(prompt, **generate.keywords))
        counts.append(fatwood.stats().restored_recordings)
    assert (counts[0], fatwood.stats().recordings, fatwood.stats().loop_runs > 0) == (0, 0, True)


@on_each_device
def test_a_chat_starts_again_with_no_recording(device, tmp_path):
    """In a process of its own, since what other tests leave in transformers decides what can be kept."""
    program = f"import test_kept_recordings as t; t.store.FEWEST_NODES = 0; t.chat_twice({device!r})"
    done = run_python("-c", program, cwd=Path(__file__).parent, FATWOOD_CACHE_DIR=str(tmp_path))
    assert done.returncode == 0, done.stderr


def test_another_process_with_other_hashes_uses_it(tmp_path):
    (tmp_path / "program.py").write_text(
        f"""{PROGRAM}
import fatwood
model = torch.nn.Sequential(*(torch.nn.Linear(4, 4) for _ in range(80)), Model()).requires_grad_(False)
compiled = fatwood.compile(model)
for x in (torch.randn(size, 4) for size in (5, 7, 9)):
    torch.testing.assert_close(vars(compiled(x)), vars(model(x)))
print(fatwood.stats().recordings)
"""
    )
    runs = [run_python("program.py", cwd=tmp_path, PYTHONHASHSEED=seed) for seed in "12"]
    assert [done.stdout for done in runs] == ["2\n", "0\n"], runs[-1].stderr
