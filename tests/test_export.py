"""`fatwood.export` and `fatwood.load`."""

import concurrent.futures
import subprocess
import sys

import numpy
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import fatwood
from convolutions import LAYERS
from exported import MODELS
from support import on_each_device, relative_error

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import fatwood, numpy
found = fatwood.load(sys.argv[1], device=sys.argv[2])(**numpy.load(sys.argv[3]))
numpy.save(sys.argv[3], found[0] if isinstance(found, tuple) else found)
"""


class Function(nn.Module):
    def __init__(self, function, **buffers):
        super().__init__()
        self.function = function
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, x, y=None):
        return self.function(self, x, y)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.fw"


def round_trip(model, args, path, device="cpu", **options):
    fatwood.export(model, args, path, **options)
    return fatwood.load(path, device=device)


def error_of(found, expected):
    assert found.shape == expected.shape
    return relative_error(torch.from_numpy(found), expected)


@on_each_device
@pytest.mark.parametrize(
    "pretrained", [False, pytest.param(True, marks=pytest.mark.sweep)], ids=["small", "real"]
)
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_matches_eager_at_other_sizes(name, pretrained, device, path):
    model, inputs_for, shapes = MODELS[name](pretrained)
    loaded = round_trip(model.eval(), (), path, device, kwargs=inputs_for(2, 9), dynamic_shapes=shapes)
    for sizes in [(2, 9), (1, 30), (1, 1), (20, 5), *[(3, 17)] * 4]:
        inputs = inputs_for(*sizes)
        expected = tree_leaves(model(**inputs))
        for ours, theirs in zip(tree_leaves(loaded(**inputs)), expected, strict=True):
            assert error_of(ours, theirs) < 1e-4

    files = [path.with_name(f"{key}.npy") for key in inputs]
    for file, value in zip(files, inputs.values(), strict=True):
        numpy.save(file, value.numpy())
    result = path.with_name("result.npy")
    subprocess.run(
        ["fatwood-run", path, "--device", device, "--input", *files, "--output", result], check=True
    )
    assert error_of(numpy.load(result), expected[0]) < 1e-4
    numpy.savez(archive := path.with_name("inputs.npz"), **inputs)
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, path, device, archive], check=True)
    assert error_of(numpy.load(f"{archive}.npy"), expected[0]) < 1e-4


@pytest.mark.parametrize("form", ["as it is", "decomposed"])
@on_each_device
def test_state_lasts_between_calls_and_is_each_copys_own(form, device, path):
    def step(self, x, position):
        self.cache.index_copy_(0, position, x[None] * self.count)
        self.count += 1
        return self.cache.sum(0)

    model = Function(step, cache=torch.zeros(5000, 4), count=torch.tensor(2.0))
    program = torch.export.export(model, (torch.ones(4), torch.tensor([0])), strict=False)
    loaded = round_trip(program.run_decompositions() if form == "decomposed" else program, None, path, device)
    assert path.stat().st_size < 5000  # Zeros take no room.
    ones = numpy.ones(4, "f4")
    assert [loaded(ones, numpy.array([n]))[0] for n in range(6)] == [2, 5, 9, 14, 20, 27]
    assert loaded.copy()(ones, numpy.array([3]))[0] == 2
    with pytest.raises((IndexError, RuntimeError), match="index out of"):
        loaded(ones, numpy.array([5000]))
    loaded.reset()
    assert loaded(ones, numpy.array([3]))[0] == 2


def test_nested_inputs_and_outputs(path):
    model = Function(lambda _, x, y: {"sum": x["a"] + x["b"][1], "rest": (x["b"][0] * y, None, y.shape[0])})
    a, b, c, y = torch.randn(4, 3).unbind()
    loaded = round_trip(model, ({"a": a, "b": [b, c]}, y), path)
    assert [
        port.name for port in loaded.inputs + loaded.outputs
    ] == "x.a x.b.0 x.b.1 y sum rest.0 rest.2".split()
    for found in (loaded(a, b, c, y), loaded({"b": (b.numpy(), c), "a": a}, y=y)):
        numpy.testing.assert_equal(found, ((a + c).numpy(), (b * y).numpy(), 3))
    with pytest.raises(TypeError, match=r"expected inputs are \(x.a: float32\[3\]"):
        loaded({"a": a}, y)


def test_tied_and_packed_weights_are_stored_once(path):
    model = nn.Sequential(
        nn.Embedding(1000, 64), nn.Linear(64, 1000, bias=False), nn.Linear(1000, 64, bias=False)
    )
    model[1].weight, model[2].weight = model[0].weight, nn.Parameter(model[0].weight.data.t())
    ids = torch.arange(7)
    assert error_of(round_trip(model, (ids,), path)(ids), model(ids).detach()) < 1e-5
    assert path.stat().st_size < 1.02 * model[0].weight.nbytes

    model, inputs_for, _ = MODELS["nf4"](False)
    fatwood.export(model.eval(), (), path, inputs_for(2, 9))
    assert path.stat().st_size < sum(weight.nbytes for weight in model.parameters()) + 100_000
    assert path.read_bytes().count(b"= quantized(") == 12


def test_a_wrong_input_is_told_what_was_expected(path):
    shapes = {"x": {0: 2 * Dim("half", max=8)}, "y": None}
    model = Function(lambda _, x, y: x.view(-1, 2, 3).sum(1) + y)
    loaded = round_trip(model, (torch.ones(6, 3), torch.ones(3)), path, dynamic_shapes=shapes)
    y = numpy.ones(3, "f4")
    assert loaded(numpy.ones((3, 10), ">f4").T, y).tolist() == [[3] * 3] * 5
    for x, message in [
        (numpy.ones((4, 3)), r"x is expected to be float32\[2\*s0, 3\], and is float64\[4, 3\]"),
        (numpy.ones((4, 3), "c8"), "expected to be float32.*complex64"),
        (numpy.ones(4, "f4"), "its rank must be 2"),
        (numpy.ones((4, 5), "f4"), "dimension 1 must have size 3"),
        (numpy.ones((5, 3), "f4"), "s0 must be a whole number"),
        (numpy.ones((18, 3), "f4"), "s0 <= 8, and dimension 0 of x is 18"),
    ]:
        with pytest.raises(ValueError, match=message):
            loaded(x, y)


def test_what_tracing_assumed_of_the_sizes_is_checked(path):
    model = Function(lambda _, x, y: x + 1 if x.shape[0] % 3 else x - 1)
    loaded = round_trip(model, (torch.ones(4),), path, dynamic_shapes=({0: Dim.DYNAMIC},))
    assert loaded(torch.zeros(5)).tolist() == [1] * 5
    with pytest.raises(ValueError, match="expected to satisfy"):
        loaded(torch.zeros(6))


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda _, x, y: torch.linalg.qr(x)[0], "linalg_qr"),
        (lambda _, x, y: x.nonzero(), "nonzero"),
        (lambda _, x, y: x * x.sum().item(), "_local_scalar_dense"),
    ],
)
def test_an_operator_that_needs_pytorch_is_named_and_the_earlier_file_stays(function, name, path):
    path.write_text("earlier")
    with pytest.raises(fatwood.UnsupportedError, match=rf"aten\.{name}.*test_export\.py:\d+"):
        fatwood.export(Function(function), (torch.ones(3, 3),), path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]


def test_bfloat16_travels_as_float32(path):
    model, x = nn.Linear(8, 8).bfloat16(), torch.randn(3, 8).bfloat16()
    found = round_trip(model, (x,), path)(x.float())
    assert found.dtype == numpy.float32
    assert error_of(found, model(x).detach()) < 1e-2


def counting_model(path, shape=(3,)):
    model = Function(lambda _, x, count: (count.add_(1), x * 2)[1])
    return round_trip(model, (torch.ones(3), torch.ones(shape)), path)


def negated_lazily():
    return torch.complex(torch.zeros(3), torch.ones(3)).conj().imag


def test_a_tensor_is_read_with_its_negative_bit(path):
    assert counting_model(path)(negated_lazily(), torch.ones(3)).tolist() == [-2.0] * 3


def test_autograd_notices_a_write_to_a_tensor(path):
    run, count, weight = counting_model(path), torch.ones(3), torch.ones(3, requires_grad=True)
    loss = (weight * count).sum()
    run(torch.ones(3), count)
    assert count.tolist() == [2.0] * 3
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        run(torch.ones(3), count := torch.ones(3))
    assert count.tolist() == [2.0] * 3
    with pytest.raises(ValueError, match="must not require gradients"):
        run(torch.ones(3), weight)
    assert weight.tolist() == [1.0] * 3


@on_each_device
def test_a_write_that_would_be_lost_is_refused(device, path):
    copied = [negated_lazily(), torch.ones(6)[::2], numpy.ones(3, ">f4")]
    run = counting_model(path)
    for count in copied if device == "cpu" else [torch.ones(3, device=device)]:
        with pytest.raises(ValueError, match="writes to its input y"):
            run(torch.ones(3), count)
    with pytest.raises(ValueError, match="writes to its input y"):
        counting_model(path, ())(torch.ones(3), numpy.float32(1))


def test_an_input_that_is_written_to_and_random_numbers(path):
    loaded = round_trip(Function(lambda _, x, y: x.add_(1) + torch.rand(50)), (torch.ones(50),), path)
    x = numpy.zeros(50, "f4")
    first, second = loaded(x), loaded(x)
    assert x.tolist() == [2] * 50
    assert ((first >= 1) & (first <= 2)).all()
    assert not numpy.allclose(first + 1, second)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("name", LAYERS)
@torch.no_grad()
def test_a_convolution_with_packed_weights_at_changing_sizes(name, layout, path):
    model = nn.Sequential(LAYERS[name](), nn.ReLU()).to(memory_format=layout)
    sizes = dict.fromkeys((0, 2, 3), Dim.AUTO)
    loaded = round_trip(model, (torch.randn(2, 48, 20, 23),), path, dynamic_shapes=[sizes])
    model.double()
    for shape in [(2, 48, 20, 23), (3, 48, 9, 8), (5, 48, 11, 17)]:
        x = torch.randn(shape)
        assert error_of(loaded(x), model(x.double())) < 2e-6


@on_each_device
def test_threads_share_a_model(device, path):
    model = nn.Sequential(nn.Linear(200, 300), nn.GELU(), nn.Linear(300, 7)).requires_grad_(False)
    loaded = round_trip(model, (torch.ones(4, 200),), path, device, dynamic_shapes=({0: Dim("rows")},))

    def check(rows):
        x = torch.randn(rows, 200)
        return error_of((loaded.copy() if rows % 2 else loaded)(x), model(x))

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert max(pool.map(check, range(1, 150))) < 1e-5


@on_each_device
@torch.no_grad()
def test_attention_that_suits_no_kernel_of_pytorch_stays_whole(device, path):
    """The CPU's needs equal widths, and a GPU's a mask that is dense along the keys."""

    def attend(_, x, y):
        mask = (torch.arange(x.shape[2], device=device) >= 0)[:, None].expand(2, 1, -1, x.shape[2])
        query, value = x.bfloat16(), y.bfloat16()
        return (
            nn.functional.scaled_dot_product_attention(query, query, value, mask).transpose(1, 2).flatten(2)
        )

    model, inputs = Function(attend), [torch.randn(2, 3, 40, width, device=device) for width in (64, 32)]
    loaded = round_trip(model, tuple(inputs), path, device)
    assert b"attention(" in path.read_bytes()
    assert error_of(loaded(*(x.cpu() for x in inputs)), model(*inputs).cpu()) < 1e-2
