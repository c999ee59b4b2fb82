"""An exported model, on NumPy arrays. Nothing here imports torch."""

import operator
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy

from fatwood import _core
from fatwood._system import nvidia


@dataclass(frozen=True)
class Port:
    """An input or an output. A size that varies is None."""

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    description: str
    is_written: bool


def _port(facts: "_core.PortFacts") -> Port:
    shape = tuple(None if size < 0 else size for size in facts.sizes)
    return Port(facts.name.decode(errors="replace"), facts.dtype, shape, facts.description, facts.is_written)


def _cuda_libraries() -> tuple[str | None, str | None]:
    """NVRTC and cuBLASLt, if NVIDIA's wheels are installed. The oldest suit the most drivers."""
    for version in (12, 13):
        found = [nvidia.library(stem, version, sys.path) for stem in ("nvrtc", "cublasLt")]
        if any(found):
            return found[0], found[1]
    return None, None


def named_leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The parts of nested sequences and mappings, as in `batch.edges.0`."""
    if isinstance(value, Mapping | list | tuple):
        keys = value.keys() if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        parts = value.values() if isinstance(value, Mapping) else value
        for key, part in zip(keys, parts, strict=True):
            yield from named_leaves(f"{name}.{key}", part)
    elif value is not None:
        yield name, value


def _is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")  # Nobody has a tensor unless it has been imported.
    return torch is not None and isinstance(value, torch.Tensor)


def _as_array(port: Port, value: Any) -> numpy.ndarray[Any, Any]:
    if _is_tensor(value):
        # DLPack drops the bits that stand for negation and conjugation, and NumPy cannot read a GPU.
        value = value.detach().resolve_conj().resolve_neg().cpu()
    has_only_dlpack = hasattr(value, "__dlpack__") and not isinstance(value, numpy.ndarray)
    array = numpy.from_dlpack(value) if has_only_dlpack else numpy.asarray(value)
    if array.dtype.name not in _core.DTYPE_NAMES:
        raise ValueError(
            f"the input {port.name} is expected to be {port.description}, and has dtype {array.dtype}"
        )
    plain: numpy.ndarray[Any, Any] = numpy.require(array, array.dtype.newbyteorder("="), ("C", "A"))
    return plain


def _require_writable(port: Port, value: Any, array: numpy.ndarray[Any, Any]) -> None:
    """Refuses an input whose array is a copy, where the model's write would be lost."""
    if _is_tensor(value):
        if value.requires_grad and sys.modules["torch"].is_grad_enabled():
            raise ValueError(f"the model writes to its input {port.name}, which must not require gradients")
        # Some versions of NumPy call every array from DLPack read-only, so that flag is not asked.
        is_writable = value.is_cpu and value.data_ptr() == array.ctypes.data
    else:
        # Whatever NumPy has to copy, such as a number, gets other memory each time.
        is_writable = numpy.may_share_memory(array, _as_array(port, value)) and array.flags.writeable
    if array.size and not is_writable:
        raise ValueError(
            f"the model writes to its input {port.name}, which must be contiguous and writable, "
            "and in the host's memory"
        )


def _count_write(value: Any) -> None:
    """Lets autograd notice that a tensor which it keeps has changed."""
    if _is_tensor(value) and not value.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(value)


def _as_prompt(value: Any) -> numpy.ndarray[Any, Any]:
    """A tokenizer may give it as a batch of one."""
    array = numpy.asarray(value.cpu() if _is_tensor(value) else value)
    if array.shape[:-1] not in ((), (1,)) or not array.ndim or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(f"a prompt is one sequence of integers, not {array.dtype.name}{list(array.shape)}")
    return numpy.array(array.reshape(-1), "int64")


class Model:
    """Call it with arrays: one for each of `inputs` in order, or nested and named as they were exported.

    It returns one array, or a tuple with one for each of `outputs`. Calls run one at a time, since they
    share the model's state. `copy` gives another with its own, for another thread or conversation.
    """

    def __init__(self, loaded: "_core.LoadedModel") -> None:
        self._loaded = loaded
        self.inputs, self.outputs = tuple(map(_port, loaded.inputs)), tuple(map(_port, loaded.outputs))
        self._lock = threading.RLock()  # A callback that calls the model gets an error, and does not hang.
        self.reset()

    def __str__(self) -> str:
        return self._loaded.description.decode(errors="replace")

    def reset(self) -> None:
        """Puts the state back as it was exported."""
        self._instance = _core.new_instance(self._loaded.model)

    def copy(self) -> "Model":
        """It shares the weights and the code, and starts with the exported state."""
        return Model(self._loaded)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._in_order(args, kwargs)
        arrays = list(map(_as_array, self.inputs, values))
        for port, value, array in zip(self.inputs, values, arrays, strict=True):
            if port.is_written:
                _require_writable(port, value, array)
                _count_write(value)
        given = [
            (_core.DTYPE_NAMES.index(array.dtype.name), array.shape, array.ctypes.data) for array in arrays
        ]
        with self._lock:
            found = _core.run_instance(self._instance, given)
        results = tuple(
            numpy.frombuffer(data, port.dtype).reshape(sizes)
            for port, (sizes, data) in zip(self.outputs, found, strict=True)
        )
        return results[0] if len(results) == 1 else results

    def generate(
        self,
        prompt: Any,
        max_new_tokens: int | None = None,
        *,
        seed: int | None = None,
        on_token: Callable[[int], object] | None = None,
    ) -> list[int]:
        """The tokens that follow `prompt`, from a model that `fatwood.export_generator` wrote.

        `on_token` gets each as it comes, and stops the generation by returning False. A model that samples
        gives the same tokens for the same `seed`, which by default is a random one.
        """
        tokens = _as_prompt(prompt)
        if max_new_tokens is not None and max_new_tokens < 1:
            raise ValueError(f"max_new_tokens must be at least 1, and is {max_new_tokens}")
        seed = int.from_bytes(os.urandom(8), "little") if seed is None else operator.index(seed)
        new: list[int] = []

        def take(token: int) -> bool:
            new.append(token)
            answer = on_token(token) if on_token else None
            return not isinstance(answer, bool | numpy.bool_) or bool(answer)

        with self._lock:
            _core.generate(self._instance, tokens.ctypes.data, len(tokens), max_new_tokens or 0, seed, take)
        return new

    def _in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        names = [port.name for port in self.inputs]
        args = tuple(value for value in args if value is not None)
        if (
            len(args) == len(names)
            and not kwargs
            and not any(isinstance(a, Mapping | list | tuple) for a in args)
        ):
            return list(args)
        parameters = [
            *dict.fromkeys(name.partition(".")[0] for name in names),
            *["an extra argument"] * len(args),
        ]
        leaves = [
            leaf
            for pair in (*zip(parameters, args, strict=False), *kwargs.items())
            for leaf in named_leaves(*pair)
        ]
        if sorted(name for name, _ in leaves) != sorted(names):
            expected = ", ".join(f"{port.name}: {port.description}" for port in self.inputs)
            given = ", ".join(name for name, _ in leaves)
            raise TypeError(f"the expected inputs are ({expected}), and the given ones are ({given})")
        return [dict(leaves)[name] for name in names]


def load(path: str | os.PathLike[str], device: Any = "cpu", *, threads: int = 0) -> Model:
    """Load a model that `fatwood.export` wrote, and compile it for this machine. It needs no torch."""
    os.stat(path)  # For the usual exceptions.
    libraries = _cuda_libraries() if str(device) != "cpu" else (None, None)
    return Model(_core.load_model(os.fsencode(path), str(device), threads, *libraries))
