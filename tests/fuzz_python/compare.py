"""Runs a program from scratch, plain and compiled, and compares all that can be seen after each call."""

import collections
import contextlib
import contextvars
import enum
import functools
import math
import re
import types
import warnings
import weakref
from collections.abc import Mapping, Set
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

import fatwood
from fatwood._capture.refusal import Miss
from fatwood._run.program import Program as Plan
from fuzz_python.definitions import definitions_for
from fuzz_python.programs import Call

TOLERANCE = 1e-5
MOST_MISSES = 5  # A program that keeps being recorded is cut short: recordings take nearly all the time.
MODULE_INTERNALS = set(vars(torch.nn.Module())) - {"_parameters", "_modules"}


@dataclass(frozen=True)
class Outcome:
    symptom: str = ""  # Empty if the program is right.
    detail: str = ""
    step: int | None = None  # Where it went wrong.
    failing_steps: tuple = ()  # Those that raise in eager.
    calls: int = 0
    replays: int = 0


def _attributes(value):
    attributes = dict(getattr(value, "__dict__", None) or {})
    attributes |= {name: getattr(value, name, None) for name in getattr(type(value), "__slots__", ())}
    return {name: v for name, v in attributes.items() if name[:2] != "__" and name not in MODULE_INTERNALS}


def _parts(value):
    """The objects that it holds."""
    if isinstance(value, Mapping):
        return [
            item for key, v in value.items() for item in (key, v) if type(item) is not int or item < 2**32
        ]
    if isinstance(value, Set):
        return sorted(value) if len(value) > 1 else list(value)
    if isinstance(value, list | tuple | collections.deque):
        return list(value)
    if isinstance(value, type):
        return [base for base in value.__bases__ if base is not object]
    if isinstance(value, types.FunctionType):
        return [value.__defaults__, *(cell.cell_contents for cell in value.__closure__ or ())]
    if isinstance(value, functools.partial):
        return [value.args, value.keywords]
    if isinstance(value, contextvars.ContextVar):
        return [value.get(None)]
    if isinstance(value, weakref.ref):
        return [value()]
    if isinstance(value, enum.Enum):
        return [value.value]
    if isinstance(value, types.MethodType | types.BuiltinMethodType):
        return [value.__self__]
    return [vars(type(value)).get("gain")]


def flatten(value, seen):
    """Yields text and arrays for its types, its contents, and which of its parts are one object."""
    kind = type(value)
    if value is None or kind in (bool, int, float, complex, bytes, str) or isinstance(value, np.generic):
        yield f"{kind.__name__} {value!r}"
    elif kind is not tuple and id(value) in seen:
        yield f"the same as object {seen[id(value)][0]}"
    elif isinstance(value, types.ModuleType) and hasattr(value, "__file__"):
        yield value.__name__
    else:
        seen[id(value)] = len(seen), value
        yield kind.__name__
        if isinstance(value, torch.Tensor):
            yield f"{value.dtype} {list(value.shape)}, requires_grad={value.requires_grad}"
            yield value.detach().numpy().copy()
            if value.is_leaf and value.grad is not None:
                yield "its gradient"
                yield value.grad.numpy()
                value.grad = None
        elif isinstance(value, np.ndarray) or kind.__name__ == "array":
            yield repr(value.tolist())
        elif isinstance(value, enum.Enum):
            yield from flatten(value.value, seen)
        else:
            parts = _parts(value)
            for part in [repr(parts)] if len(parts) > 1000 else parts:
                yield from flatten(part, seen)
        for name, part in () if isinstance(value, enum.Enum | enum.EnumMeta) else _attributes(value).items():
            yield f"attribute {name}"
            yield from flatten(part, seen)


def _is_alike(ours, theirs):
    if isinstance(ours, str) or isinstance(theirs, str):
        return type(ours) is type(theirs) and ours == theirs
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    if ours.tobytes() == theirs.tobytes():
        return True
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
    return np.allclose(ours, theirs, TOLERANCE, TOLERANCE * scale, equal_nan=True)


def _difference(actual, expected):
    for ours, theirs in zip([*actual, "nothing more"], [*expected, "nothing more"], strict=False):
        if not _is_alike(ours, theirs):
            return f"Fatwood gives {str(ours)[:300]}\neager gives {str(theirs)[:300]}"
    return None


@functools.cache
def _code(definition):
    return compile(definition, "<definitions>", "exec")


def _attempt(run, source, namespace):
    """The value, and the text of the exception."""
    try:
        return run(source, namespace), None
    except Exception as error:
        message = str(error).partition("\n")[0]  # A C++ stack may follow.
        message = message.replace(
            "'CompiledFunction' object", "'function' object"
        )  # Each names its own type.
        return None, re.sub(r"0x[0-9a-f]+|\d{12,}", "...", f"{type(error).__name__}: {message}")


@dataclass
class Observation:
    error: str | None
    seen: list
    is_replay: bool
    errors_of_plans: list


@contextlib.contextmanager
def _errors_of_plans():
    """Collects them, since Fatwood may answer one by running the Python, which gives the right result."""
    errors, run = [], Plan.__call__

    def watched(*args, **kwargs):
        try:
            return run(*args, **kwargs)
        except Miss:  # A guard that is checked inside the plan.
            raise
        except Exception as error:
            errors.append(f"{type(error).__name__}: {error}")
            raise

    with mock.patch.object(Plan, "__call__", watched):
        yield errors


def _observe_step(program, step, namespace, errors_of_plans):
    if not isinstance(step, Call):
        return Observation(_attempt(exec, program.source_of(step), namespace)[1], [], False, [])
    errors_of_plans.clear()
    before = fatwood.stats()
    result, error = _attempt(eval, program.source_of(step), namespace)
    after = fatwood.stats()
    is_replay = after.runs > before.runs and after.uncompiled == before.uncompiled
    state = [_attempt(eval, source, namespace) for source in program.state()]
    return Observation(error, list(flatten((result, state), {})), is_replay, errors_of_plans.copy())


def observe(program, compile, most_misses=math.inf):
    """An observation for each step, until so many calls have returned without being replays."""
    setup, cleanup = program.setup(), program.cleanup()
    namespace = {"__name__": "__main__", "compile": compile}
    for definition in definitions_for("\n".join([setup, cleanup, *map(program.source_of, program.steps)])):
        exec(_code(definition), namespace)
    try:
        exec(setup, namespace)
        with _errors_of_plans() as errors:
            observations, misses = [], 0
            for step in program.steps:
                observations.append(last := _observe_step(program, step, namespace, errors))
                misses += isinstance(step, Call) and not (last.is_replay or last.error)
                if misses >= most_misses:
                    break
            return observations
    finally:
        exec(cleanup, namespace)


def _first_fault(actual, expected):
    """Its symptom, its detail and its step."""
    for n, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if ours.error != theirs.error:
            detail = f"Fatwood raises {str(ours.error)[:300]}\neager raises {str(theirs.error)[:300]}"
            return "an error" if ours.error else "a wrong value", detail, n
        if detail := _difference(ours.seen, theirs.seen):
            return "a wrong value", detail, n
        if ours.errors_of_plans and not theirs.error:
            return "a plan that raises", ours.errors_of_plans[0][:300], n
    return ()


def _run(*arguments):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        warnings.filterwarnings("error", "Fatwood's plan has failed")
        return contextvars.Context().run(observe, *arguments)


def _uncompiled(function):
    return function


def compare(program):
    fatwood.reset()
    actual = _run(program, fatwood.compile, MOST_MISSES)
    program = replace(program, steps=program.steps[: len(actual)])
    expected = _run(program, _uncompiled)
    fault = _first_fault(actual, expected)
    if fault and (unstable := _first_fault(_run(program, _uncompiled), expected)):
        fault = "eager differs from itself", *unstable[1:]
    return Outcome(
        *fault,
        failing_steps=tuple(n for n, observation in enumerate(expected) if observation.error),
        calls=sum(isinstance(step, Call) for step in program.steps),
        replays=sum(observation.is_replay and not observation.error for observation in actual),
    )
