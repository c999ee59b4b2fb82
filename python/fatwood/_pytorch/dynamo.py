"""What the backend asks of Dynamo, while that is handing a graph over."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch._dynamo import exc, symbolic_convert, utils
from torch._dynamo.guards import GuardBuilder
from torch._dynamo.source import AttrSource
from torch._guards import TracingContext
from torch.fx import Graph, Node

from fatwood._diagnostics.journal import Event, Kind
from fatwood._pytorch import eager

HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# A stack that leads through an override, with what comes before the outermost one.
IN_OVERRIDE = re.compile(r"(?P<callers>.*?), line (?P<line>\d+), in __torch_function__\n.*", re.DOTALL)


def _translator() -> Any:
    """It holds what Dynamo knows of the frame. None if something else has called the backend."""
    return getattr(symbolic_convert.tls, "current_tx", None)


def guard_hooks() -> None:
    """Has a module's first hook cause a new graph. By default Dynamo notes these guards, and drops them."""
    context = TracingContext.try_get()
    guards: Any = context.guards_context.dynamo_guards if context else ()
    count = len(guards)
    for guard in list(guards):
        kind, source = getattr(guard.create_fn, "__name__", None), guard.originating_source
        if kind == "EMPTY_NN_MODULE_HOOKS_DICT" and source.member in HOOK_TABLES:
            guards.add(source.make_guard(GuardBuilder.SEQUENCE_LENGTH))
        elif kind == "NN_MODULE":  # A module that Dynamo has not looked into, as in 2.4.
            for table in HOOK_TABLES:
                guards.add(AttrSource(source, table).make_guard(GuardBuilder.SEQUENCE_LENGTH))
    if _translator() and len(guards) > count:
        source = _translator().import_source(torch.nn.modules.module.__name__)
        for table in HOOK_TABLES:
            guards.add(AttrSource(source, f"_global{table}").make_guard(GuardBuilder.SEQUENCE_LENGTH))


def has_drawn_in_python() -> bool:
    """Whether the graph holds what one of Python's generators gave this time, as for `random.shuffle`."""
    effects = _translator() and _translator().output.side_effects
    return bool(effects) and any(
        type(variable).__name__ == "RandomVariable" and variable.source and effects.is_modified(variable)
        for variable in effects.id_to_variable.values()
    )


def has_lost_a_subclass(graph: Graph, inputs: list[Any]) -> bool:
    """Whether a `__torch_function__` computes on what it got from an operator. The class is then lost."""
    kinds = {type(value) for value in inputs if isinstance(value, torch.Tensor)}
    if not any(eager.has_function_override(kind) and eager.is_traceable_class(kind) for kind in kinds):
        return False
    stacks = {node: IN_OVERRIDE.fullmatch(node.meta.get("stack_trace") or "") for node in graph.nodes}
    return any(
        here
        and (there := stacks[operand])
        and here["callers"] == there["callers"]
        and here["line"] != there["line"]
        for node, here in stacks.items()
        for operand in node.all_input_nodes
    )


def dropped_nodes() -> list[Node]:
    """Those that Dynamo traced and then found dead, or equal to another. They have lost their operands."""
    names = _translator().output.graph._graph_namespace._obj_to_name if _translator() else ()
    return [node for node in names if isinstance(node, Node) and node._erased]


def assumptions() -> list[Any]:
    """The SymPy relations that tracing has relied on."""
    return [guard.expr for guard in _translator().output.shape_env.guards] if _translator() else []


def float_symbols() -> list[torch.SymFloat]:
    """The floats that the frame was given, and that Dynamo has made symbolic."""
    tracked = _translator().output.tracked_fakes if _translator() else ()
    return [entry.fake for entry in tracked if isinstance(entry.fake, torch.SymFloat)]


def retrace_with_constants(symbols: Iterable[Any]) -> None:
    """Has Dynamo trace the frame again, as if these had never changed. Returns only if it cannot.

    Dynamo makes a number symbolic when its record has two values, so the record is dropped.
    """
    translator = _translator()
    restart = getattr(exc, "TensorifyScalarRestartAnalysis", None)  # No other may leave a backend.
    if restart is None or not torch._dynamo.config.assume_static_by_default:
        return
    sources = translator.output.shape_env.var_to_sources
    names = [source.name for symbol in symbols for source in sources.get(symbol, ())]
    names = [name() if callable(name) else name for name in names]
    code = translator.output.root_tx.f_code
    for key, state in torch._dynamo.pgo.get_code_state().items():
        if (key.filename, key.firstlineno, key.name) == (code.co_filename, code.co_firstlineno, code.co_name):
            changed = [known for known in state.automatic_dynamic if any(known in name for name in names)]
            for known in changed:
                del state.automatic_dynamic[known]
    # The log lasts through the attempts at one frame. A size that is marked dynamic would be so each time.
    attempts = vars(translator.speculation_log).setdefault("fatwood_retraced", set())
    if not attempts.issuperset(names):
        attempts.update(names)
        raise restart


def skip_frame(reason: str) -> NoReturn:
    raise exc.SkipFrame(f"it {reason}")


def held_tensors(module: torch.fx.GraphModule) -> list[tuple[Any, str, Any]]:
    """2.4 leaves PyTorch's modules whole in a graph, and AOTAutograd keeps the weights that they have now."""
    parts = list(module.modules())[1:]
    tables = (table for part in parts for table in (part._parameters, part._buffers))
    return [(table, name, tensor) for table in tables for name, tensor in table.items()]


def traced_function() -> str:
    """The name of the function whose graph Dynamo is handing over."""
    code = getattr(_translator(), "f_code", None)
    return str(getattr(code, "co_qualname", None) or getattr(code, "co_name", "a graph"))


def events_of_dynamo() -> Iterator[Event]:
    """Since it was last reset."""
    for broken in utils.graph_break_reasons:
        frame = broken.user_stack[-1] if broken.user_stack else None
        line = f"{frame.filename}:{frame.lineno}" if frame else "an unknown line"
        yield Event(
            Kind.BREAK, frame.name if frame else "a function", f"Dynamo: {_short_reason(broken.reason)}", line
        )
    for code, failures in utils.guard_failures.items():
        for failure in failures:
            yield Event(
                Kind.RECOMPILE,
                code.co_name,
                _short_reason(failure),
                f"{code.co_filename}:{code.co_firstlineno}",
            )


def _short_reason(reason: object) -> str:
    """Dynamo goes on with hints and stacks."""
    lines = [line.strip() for line in str(reason).splitlines() if line.strip()]
    explained = [line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation: ")]
    return re.sub(r"^\d+/\d+: |\s+# .*", "", (explained or lines or [""])[0])
