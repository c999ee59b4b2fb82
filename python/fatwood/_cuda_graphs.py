"""Replays the launches of a program from CUDA graphs.

A graph has its addresses built in. PyTorch's allocator soon hands out the same ones again and again, so there
is a graph for each set of them that recurs, and any other call launches as usual. Every result is a new
allocation, which no later call overwrites. Small tensors move about, so those are copied in and out of places
that stay.

A large workspace is allocated for each call too, so that PyTorch has the use of it in between. Other
temporaries lie in a pool that all the graphs of a stream share, since none outlives its replay.
"""

import collections
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch

from fatwood import _core, _pytorch
from fatwood._encoding import is_plain
from fatwood._homes import Homes, whole_storage
from fatwood._stats import totals
from fatwood._values import span

SMALL_BYTES = 1 << 20
MOST_COPIED_INPUTS = 32
MOST_LAYOUTS = 32
MOST_GRAPHS = 8  # Of one layout.
REMEMBERED_CALLS = 16
CALLS_PER_CAPTURE = 16  # Once the first few have been made, since each costs as much as several calls.

LEASED = -1  # In place of an output's number.

Launch = Callable[..., list[Any]]

_capturing = threading.Lock()
_live: dict[tuple[int, int], "weakref.WeakSet[torch.cuda.CUDAGraph]"] = collections.defaultdict(
    weakref.WeakSet
)
_side_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


@dataclass
class Traits:
    """What a program is, to its graphs."""

    launch: Launch  # Takes the inputs, and perhaps a function that places the outputs.
    copy_and_check: Callable[[int, list[Any], list[Any]], bool]
    device: torch.device
    written: frozenset[int]
    settled: bytes
    first_saved: int


class _Memories(NamedTuple):
    """What one call has allocated."""

    workspace: torch.Tensor | None
    own: list[Any]
    block: torch.Tensor | None


class _Layout:
    """The graphs for inputs with certain sizes and strides, on one stream."""

    def __init__(
        self, traits: Traits, stream: int, homes: Homes, workspace_bytes: int, addresses: bytes
    ) -> None:
        self._traits, self._stream, self._homes = traits, stream, homes
        self._workspace_bytes = workspace_bytes if workspace_bytes > SMALL_BYTES else 0
        self._last = numpy.frombuffer(addresses, numpy.int64)
        self._fixed = numpy.ones(len(self._last), bool)
        self._places: dict[int, torch.Tensor] = {}  # Of the inputs that are copied.
        self._small = [n for n, home in enumerate(homes.own) if home.nbytes <= SMALL_BYTES]
        self._large = [n for n, home in enumerate(homes.own) if home.nbytes > SMALL_BYTES]
        self._small_places: list[torch.Tensor] = []
        self._graphs: dict[Any, torch.cuda.CUDAGraph] = {}
        self._recent: collections.deque[Any] = collections.deque(maxlen=REMEMBERED_CALLS)
        self._credit = MOST_GRAPHS * CALLS_PER_CAPTURE
        self._turn = threading.Lock()

    def run(self, inputs: list[Any], addresses: bytes) -> list[Any]:
        homes = self._homes
        workspace = homes.allocate_bytes(self._workspace_bytes) if self._workspace_bytes else None
        own: list[Any] = [None] * len(homes.own)
        for n in self._large:
            own[n] = homes.allocate(homes.own[n])
        block = homes.allocate_bytes(homes.block_bytes) if homes.saved else None
        memories = _Memories(workspace, own, block)
        now = numpy.frombuffer(addresses, numpy.int64)
        outputs = tuple([memory.data_ptr() for memory in (workspace, block, *own) if memory is not None])
        with self._turn:
            graph = self._graphs.get((now[self._fixed].tobytes(), outputs)) or self._on_miss(
                inputs, now, outputs, memories
            )
            self._last, self._credit = now, min(self._credit + 1, MOST_GRAPHS * CALLS_PER_CAPTURE)
            if graph:
                self._copy_and_check(list(self._places.values()), [inputs[n] for n in self._places])
                graph.replay()
                totals.cuda_graph_runs += 1
            for n in self._small:  # The device is at work by now.
                own[n] = homes.allocate(homes.own[n])
            if graph:
                self._copy_and_check([own[n] for n in self._small], self._small_places)
        if not graph:
            self._launch_into(inputs.copy(), memories)
        results = homes.outputs(inputs, own, block)
        inputs.clear()
        return results

    def _copy_and_check(self, destinations: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
        if not self._traits.copy_and_check(self._stream, destinations, sources):
            _pytorch.copy_all(destinations, sources)

    def _on_miss(self, inputs: list[Any], now: Any, outputs: Any, memories: _Memories) -> Any:
        moved = numpy.flatnonzero((now != self._last) & self._fixed).tolist()
        if len(moved) + len(self._places) <= MOST_COPIED_INPUTS:
            for n in moved:
                self._start_copying(n, inputs[n])
        key = now[self._fixed].tobytes(), outputs
        if key not in self._recent or self._credit < CALLS_PER_CAPTURE:
            self._recent.append(key)
            return None
        self._credit -= CALLS_PER_CAPTURE
        graph = self._capture(inputs, memories)
        if len(self._graphs) == MOST_GRAPHS:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return graph

    def _start_copying(self, position: int, tensor: torch.Tensor) -> None:
        is_dense = (
            is_plain(tensor)
            and span(tensor.shape, tensor.stride()) == tensor.numel()
            and all(tensor.stride())
        )
        if position not in self._traits.written and is_dense and tensor.nbytes <= SMALL_BYTES:
            with torch.inference_mode(False):
                self._places[position] = torch.empty_strided(
                    tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
                )
            self._fixed[position] = False
            self._graphs.clear()

    def _launch_into(self, inputs: list[Any], memories: _Memories) -> None:
        homes = self._homes
        workspace, own, block = memories
        workspaces = iter([workspace])  # It is the first that a run leases.
        all_memories = own if block is None else own + homes.in_block(block)
        pairs = list(zip(homes.own + homes.saved, all_memories, strict=False))
        memory_of = {n: memory for home, memory in pairs for n in home.outputs}

        def place(sizes: Any, strides: Any, output: int) -> Any:
            return (
                next(workspaces, None) if output == LEASED else memory_of[output].as_strided(sizes, strides)
            )

        outputs = self._traits.launch(inputs, place)
        for home, memory in pairs:
            made = outputs[next(iter(home.outputs))]
            if _pytorch.storage_identity(made) != _pytorch.storage_identity(memory):  # ATen has allocated it.
                memory.copy_(whole_storage(made))

    def _capture(self, inputs: list[Any], memories: _Memories) -> torch.cuda.CUDAGraph:
        device, graph = self._traits.device, torch.cuda.CUDAGraph()
        where = device.index, self._stream
        self._copy_and_check([], [])
        with _capturing, _pytorch.outside_inference_mode():
            if not self._small_places:
                self._small_places = [self._homes.allocate(self._homes.own[n]) for n in self._small]
            places = dict(zip(self._small, self._small_places, strict=True))
            sharer = next(iter(_live[where]), None)
            if where not in _side_streams:
                _side_streams[where] = torch.cuda.Stream(device)
            with torch.cuda.stream(_side_streams[where]):
                graph.capture_begin(sharer.pool() if sharer else None, capture_error_mode="thread_local")
                try:
                    given = [self._places.get(n, value) for n, value in enumerate(inputs)]
                    own = [places.get(n, memory) for n, memory in enumerate(memories.own)]
                    self._launch_into(given, memories._replace(own=own))
                finally:
                    graph.capture_end()
            _live[where].add(graph)
        return graph


class Graphs:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._layouts: dict[tuple[bytes, int], _Layout | None] = {}

    def run(self, inputs: list[Any]) -> list[Any]:
        traits = self._traits
        survey = _core.survey(inputs, traits.settled)
        if survey is None or torch.cuda.is_current_stream_capturing():
            return traits.launch(inputs)
        key = survey[0], _pytorch.current_stream_address(traits.device.index)
        if layout := self._layouts.get(key):
            with torch.no_grad():
                return layout.run(inputs, survey[1])
        if key not in self._layouts:  # Sizes that are met only once cost nothing.
            if len(self._layouts) == MOST_LAYOUTS:
                self._layouts.pop(next(iter(self._layouts)), None)
            self._layouts[key] = None
            return traits.launch(inputs)
        leases: list[int] = []
        outputs = traits.launch(
            inputs.copy(), lambda sizes, _, n: leases.append(sizes[0]) if n == LEASED else None
        )
        homes = Homes(inputs, outputs, traits.first_saved, traits.device)
        self._layouts[key] = (
            _Layout(traits, key[1], homes, sum(leases[:1]), survey[1]) if homes.is_known else None
        )
        inputs.clear()
        return outputs
