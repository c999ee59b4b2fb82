"""The ways to run a random program, and the comparison with eager."""

import functools
import operator
import sys
import types
import warnings

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fatwood
from fatwood._options import Options
from fatwood._run.compiler import compile_graph
from fuzz.programs import is_small, random_program
from support import CALLS_BEFORE_A_GRAPH, compiled, graphs_for_short_plans, run_graph


class Recorder(TorchDispatchMode):
    """Makes a graph of the ATen calls of a real run, views and writes included."""

    def __init__(self, inputs):
        super().__init__()
        self.graph = torch.fx.Graph()
        self.constants = {}
        self.nodes = {}
        for n, tensor in enumerate(inputs):
            self._bind(tensor, self.graph.placeholder(f"v{n}"))

    def _bind(self, value, node):
        node.meta["val"] = value
        if isinstance(value, torch.Tensor):
            self.nodes[value] = node
        elif isinstance(value, list | tuple):
            for n, item in enumerate(value):
                self._bind(item, self.graph.call_function(operator.getitem, (node, n)))

    def node_of(self, tensor):
        if tensor not in self.nodes:
            name = f"constant{len(self.constants)}"
            self.constants[name] = tensor.clone()
            self._bind(tensor, self.graph.create_node("get_attr", name))
        return self.nodes[tensor]

    def __torch_dispatch__(self, target, kinds, args=(), kwargs=None):
        traced = tree_map_only(torch.Tensor, self.node_of, (args, kwargs or {}))
        before = args[0].detach() if torch.Tag.inplace_view in target.tags else None
        result = target(*args, **(kwargs or {}))
        if before is not None:  # It changes the view, and leaves the memory alone.
            self.nodes[args[0]].meta["val"] = before
            target, traced = torch.ops.aten.alias.default, (traced[0][:1], {})
        self._bind(result, self.graph.call_function(target, *traced))
        return result


def with_gradients(function, inputs):
    outputs = function(*inputs)
    results = [output for output in outputs if output.requires_grad]
    if not results:
        return outputs
    weights = [(torch.arange(r.numel(), device=r.device) % 3 - 1).view(r.shape).to(r.dtype) for r in results]
    return outputs + list(
        torch.autograd.grad(results, inputs, weights, allow_unused=True, materialize_grads=True)
    )


def recorded(function, inputs):
    with Recorder(inputs) as recorder:
        outputs = with_gradients(function, inputs)
    recorder.graph.output([recorder.node_of(output) for output in outputs])
    return types.SimpleNamespace(graph=recorder.graph, **recorder.constants)


def run_direct(program, device):
    """Feeds the calls straight to the lowering."""
    module = recorded(program.function(), program.arguments(device)[0])
    return lambda inputs: run_graph(module, [tensor.detach() for tensor in inputs])


def run_frozen(program, device):
    """The same, where all inputs but the first are frozen weights."""
    module = recorded(program.function(), program.arguments(device)[0])
    run = compile_graph(module, Options(freeze=True)).forward
    return lambda inputs: run(
        [inputs[0].detach(), *(torch.nn.Parameter(x.detach(), False) for x in inputs[1:])]
    )


def run_compiled(program, device):
    fatwood.reset()
    return functools.partial(with_gradients, compiled(program.function()))


def run_captured(program, device):
    fatwood.reset()
    return functools.partial(with_gradients, fatwood.compile(program.function(), strict=True))


def is_refused_by_pytorch(program, device):
    """Whether tracing raises with no Fatwood involved. That is a refusal, and no wrong result."""
    torch.compiler.reset()
    run = torch.compile(program.function(), backend="aot_eager")
    try:
        for length in ENGINES["compile"][1]:
            if run_eager(program, device, length) is None:
                break
            run(*program.arguments(device, length)[0])
    except Exception:
        return True
    return False


REFUSED = "refused: "
FRONT_ENDS = ("compile", "capture")
ENGINES = {
    "direct": (run_direct, [5]),
    "frozen": (run_frozen, [5]),
    "compile": (run_compiled, [5, 7, 12]),
    "capture": (run_captured, [5, 7, 12]),
}


def run_eager(program, device, length):
    """None if eager refuses the program, or if its values grow too large to be exact."""
    inputs, owners = program.arguments(device, length)
    function, is_exact = program.function(), True

    def watch(frame, event, _argument):
        nonlocal is_exact
        is_exact = is_exact and all(map(is_small, frame.f_locals.values()))
        return watch

    sys.settrace(lambda frame, *_: watch if length != 5 and frame.f_code is function.__code__ else None)
    try:
        outputs = with_gradients(function, inputs)
    except (RuntimeError, IndexError, NameError, ValueError, ZeroDivisionError):
        return None
    finally:
        sys.settrace(None)
    return (outputs, owners) if is_exact else None


def _sharing(tensors):
    memories = [
        tensor.untyped_storage().data_ptr() if tensor.numel() else -n for n, tensor in enumerate(tensors)
    ]
    return [memories.index(memory) for memory in memories]


def rehearsals(engine, device):
    """How many calls on other values come before the one that counts, so that it is a replay."""
    if engine in FRONT_ENDS and device != "cpu":
        return CALLS_BEFORE_A_GRAPH
    return int(engine == "capture")


def compare(program, engine, device):
    prepare, lengths = ENGINES[engine]
    run = None
    for length in lengths:
        expected = run_eager(program, device, length)
        if expected is None:
            return
        run = run or prepare(program, device)
        for draw in range(rehearsals(engine, device)):
            run(program.arguments(device, length, 1 + draw)[0])
        inputs, owners = program.arguments(device, length)
        runs = fatwood.stats().runs
        actual = run(inputs), owners
        assert engine != "capture" or fatwood.stats().runs > runs, "the call was no replay"
        for ours, theirs in zip(actual[0] + owners, expected[0] + expected[1], strict=True):
            scale = float(theirs.detach().abs().max()) if theirs.is_floating_point() and theirs.numel() else 0
            tolerance = (
                {"rtol": 1e-4, "atol": 1e-4 * max(scale, 10)}
                if scale == scale and theirs.is_floating_point()
                else {}
            )
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerance)
        count = len(program.outputs)
        assert _sharing(actual[0][:count] + owners) == _sharing(expected[0][:count] + expected[1]), (
            "other results share memory"
        )


def failure(program, engine, device):
    with warnings.catch_warnings(), graphs_for_short_plans():
        warnings.simplefilter("ignore")
        try:
            compare(program, engine, device)
        except Exception as error:
            return error
    return None


def check_seed(seed, engine="direct", device="cpu"):
    """None if the program is right, and otherwise a report on the smallest part of it that is wrong."""
    program = random_program(seed, has_aliases=engine in FRONT_ENDS)
    error = failure(program, engine, device)
    if error is None:
        return None
    if engine == "compile" and is_refused_by_pytorch(program, device):
        return f"{REFUSED}PyTorch cannot trace seed {seed}: {str(error)[:200]}"
    if engine == "capture" and type(error) is fatwood.UnsupportedError:
        return f"{REFUSED}seed {seed}: {error}"
    candidates = program.smaller()
    while (candidate := next(candidates, None)) is not None:
        if type(again := failure(candidate, engine, device)) is type(error):
            program, error, candidates = candidate, again, candidate.smaller()
    heading = f"seed {seed}, gradients {program.has_gradients}, {program.inputs}"
    return f"{heading}\n{program}{type(error).__name__}: {str(error)[:400]}"


def check_and_count(seed, engine, device):
    """The report, and whether a CUDA graph was replayed."""
    return check_seed(seed, engine, device), bool(fatwood.stats().cuda_graph_runs)
