"""Notices uses of tensors that bypass PyTorch's dispatcher, and that the recorder would therefore miss.

It is a function mode, so it also sees calls such as `.numpy()` and `.data_ptr()`, which run no operator. Each
is allowed, guarded or refused.
"""

import re
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from fatwood._bridge import recurrent
from fatwood._capture.record import attention, floats
from fatwood._capture.record.inputs import Inputs
from fatwood._capture.record.numbers import present_value
from fatwood._capture.record.recorder import NO_SCOPE, Recorder, Way
from fatwood._capture.record.subclasses import NewClasses
from fatwood._capture.refusal import Refuse
from fatwood._capture.watch.interception import Call
from fatwood._capture.watch.monitor import Monitor
from fatwood._capture.watch.nodes import Node
from fatwood._pytorch import eager, engine, flex
from fatwood._pytorch.values import SEQUENCES, flatten, hinted, hinted_sizes, mapped, tensors_in

MOST_LISTED = 1024

Tensor = torch.Tensor


def _members(names: str) -> list[Any]:
    """As the mode sees each one: an attribute is its getter."""
    found = [getattr(Tensor, name) for name in names.split() if hasattr(Tensor, name)]
    return [member if callable(member) else member.__get__ for member in found]


SET_DATA = vars(eager.C.TensorBase)["data"].__set__
REFUSED: dict[Any, str] = {
    **dict.fromkeys(_members(eager.RAW_ACCESS), "takes the memory or the values of a tensor out of PyTorch"),
    SET_DATA: "assigns to `.data`",
}
SET_REQUIRES_GRAD = (Tensor.requires_grad_, vars(eager.C.TensorBase)["requires_grad"].__set__)
PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
GRADIENTS = frozenset([*_members("grad"), vars(eager.C.TensorBase)["grad"].__set__])
# A layer often does these only at its first call, as bitsandbytes does to repack a weight.
TRANSIENT = (Tensor.data_ptr, SET_DATA)

# What a function may tell of a tensor without calling an operator. Anything else is refused. These follow
# from what the guards check,
GUARDED_FACTS = frozenset(
    """
    __dir__ __len__ cudnn_is_acceptable device dim dim_order dtype element_size get_device is_complex
    is_conj is_contiguous is_cpu is_cuda is_distributed is_floating_point is_ipu is_maia is_meta is_mkldnn
    is_mps is_mtia is_neg is_nested is_quantized is_same_size is_signed is_sparse is_sparse_csr is_vulkan
    is_xla is_xpu itemsize layout nbytes ndim ndimension nelement numel requires_grad result_type shape size
    storage_offset stride type
    """.split()
)
# these from the recording if the call has made the tensor,
HISTORY_FACTS = frozenset(
    """
    _backward_hooks _is_view grad_fn is_leaf output_nr register_hook register_post_accumulate_grad_hook
    retains_grad
    """.split()
)
# and these if it has made its memory too.
MEMORY_FACTS = frozenset("_base is_inference is_pinned is_shared".split())
KNOWN_FACTS = GUARDED_FACTS | HISTORY_FACTS | MEMORY_FACTS
# Half of a model's calls ask for these, which need nothing but a look at the tensor.
COMMON_FACTS = frozenset(
    _members("device dim dtype is_contiguous is_cuda ndim numel requires_grad shape size")
)

TAKES_ONLY_A_DESCRIPTION = re.compile(r"to|new|new_\w+|\w+_as_?|\w+_like")  # Of one of its tensors.
CONVERSIONS = frozenset(_members("__bool__ __complex__ __float__ __index__ __int__ item"))
INDEXINGS = frozenset(_members("__getitem__ __setitem__"))


def _name_of(function: Any) -> str:
    """For the getter or the setter of an attribute, that of the attribute."""
    name = str(getattr(function, "__name__", ""))
    return getattr(function.__self__, "__name__", name) if name in ("__get__", "__set__") else name


def _fingerprint(value: Any) -> Any:
    if isinstance(value, Tensor):
        return hinted_sizes(value.shape) if not value.is_nested else None
    if type(value) is slice:  # A bound may be a tensor.
        return tuple(map(_fingerprint, (value.start, value.stop, value.step)))
    value = hinted(present_value(value))
    return repr(value) if value is None or isinstance(value, (int, float, str, tuple)) else None


def _has_listed_tensors(data: list[Any]) -> bool:
    return any(tensors_in(item) for item in data if isinstance(item, SEQUENCES))


class Escapes(TorchFunctionMode):
    def __init__(
        self,
        recorder: Recorder,
        inputs: Inputs,
        monitor: Monitor,
        refuse: Refuse,
        expected: list[Any] | None = None,
    ) -> None:
        """A rehearsal expects the fingerprint of the real call."""
        super().__init__()
        self._expected = expected
        # Each call that gave a tensor. Two runs that agree on it went the same way.
        self.fingerprint: list[Any] = []
        self.uses_attention = False
        self.modes: list[TorchFunctionMode] = []  # The others that see the Python inside a backward pass.
        self._recorder, self._inputs, self._monitor, self._refuse = recorder, inputs, monitor, refuse
        self.new_classes = NewClasses(recorder, monitor)
        monitor.calls.on_pass = self._on_pass

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not self._recorder.is_on:
            return func(*args, **kwargs)
        if eager.awaits_a_subclass(types):
            return NotImplemented  # The class gets the call, and each call that it makes comes here.
        if func in COMMON_FACTS and not kwargs and (len(args) == 1 or type(args[1]) is int):
            if self._inputs.is_new(args[0]):
                self._unwatched(self._inputs.look_at, args[0])
            return func(*args)
        name, operands, nodes = self._unwatched(self._take_in, func, args, kwargs)
        if func in REFUSED:
            self._refuse(REFUSED[func], is_transient=func in TRANSIENT)
        elif func is Tensor.retain_grad:
            self._note_retaining(nodes[0])
            return func(*args, **kwargs)
        elif func in PASSES:
            return func(*args, **kwargs)  # It comes to `_on_pass`.
        elif func in GRADIENTS:
            self._unwatched(self._recorder.step.note_gradient, args[0])
            if len(args) == 2 and args[1] is None:
                self._unwatched(self._recorder.step.note_clearing, args[0])
            return func(*args, **kwargs)
        elif (
            func in (Tensor.item, Tensor.__bool__)
            and (way := self._way_to_read(func, args[0])) is not Way.FIXED
        ):
            item = self._unwatched(self._recorder.read_item, args[0], way)
            return item if func is Tensor.item else bool(item)
        elif func is Tensor.__float__ and self._unwatched(self._recorder.scalars.has_counted, args[0]):
            return float(self._unwatched(self._recorder.read_item, args[0], Way.EARLY))
        elif name in HISTORY_FACTS and nodes and nodes[0] and not self._has_no_history(name, nodes[0]):
            self._refuse(f"depends on the place of {nodes[0].path} in autograd's graph")
        elif name in MEMORY_FACTS and nodes and (source := self._source_of(tensors_in(operands)[0])):
            self._refuse(f"depends on `{name}` of {source.path}, which no guard checks")
        elif name == "is_nested" and eager.would_nest(sys._getframe(1)):
            self._refuse("calls a TransformerEncoder that would make a nested tensor of its padded input")
        elif func is Tensor.storage_offset:
            self._note_offset(args[0])
        elif func is Tensor.tolist:
            return self._list(args[0])
        self.uses_attention |= "attention" in name
        operator_count = self._recorder.operator_count
        self._recorder.unseen_reads.begin()
        result = self._run(func, args, kwargs)
        if func in SET_REQUIRES_GRAD and nodes[0] in self._inputs:
            self._unwatched(self._note_requires_grad, nodes[0])
        # Watching this would take a fifth of the time of a recording.
        self._unwatched(
            self._note_call, name, operands, result, self._recorder.operator_count > operator_count
        )
        return result

    def _take_in(self, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[str, list[Any], list[Any]]:
        """The name of a call, its operands, and the nodes of the tensors among them."""
        operands = flatten([*args, *kwargs.values()])
        nodes = [self._inputs.look_at(value) for value in operands if isinstance(value, Tensor)]
        return _name_of(func), operands, nodes

    def _note_call(self, name: str, operands: list[Any], result: Any, has_operators: bool) -> None:
        has_tensors = any(isinstance(value, Tensor) for value in operands)
        if has_tensors and self._recorder.is_on and self._expected is None:
            self._check_account(name, operands, result, has_operators)
        if self._recorder.is_on and (results := tensors_in(result)):
            originals = map(self._recorder.floats.original, (*operands, *results))
            self.fingerprint.append((name, list(map(_fingerprint, originals))))
            if (
                self._expected is not None
                and self._expected[len(self.fingerprint) - 1 : len(self.fingerprint)] != self.fingerprint[-1:]
            ):
                self._refuse(f"goes another way when its tensors are fake, to {name}")

    def _unwatched(self, function: Callable[..., Any], *args: Any) -> Any:
        with eager.without_function_modes():
            return self._monitor.unwatched(function, *args)

    def _way_to_read(self, func: Any, tensor: Tensor) -> Any:
        return self._unwatched(lambda: self._recorder.way_to_read(tensor, is_truth=func is not Tensor.item))

    def _note_retaining(self, node: Node | None) -> None:
        if self._expected is not None:  # The real call has answered for it.
            return
        if node and node in self._inputs and not self._recorder.step.passes:
            self._inputs[node].retains_grad = True
        else:
            self._refuse("keeps the gradient of a tensor that it has made")

    def _note_requires_grad(self, node: Node) -> None:
        """A weight that is thawed stays so, and only the next call's recording would be of use."""
        held = self._inputs[node]
        is_first = node.is_argument and not held.requires_grad and node not in self._recorder.tape.inputs
        held.is_thawed = node.value.requires_grad and (held.is_thawed or is_first)

    def _has_no_history(self, name: str, node: Node) -> bool:
        """`zero_grad` asks that of each gradient, and the guard on `requires_grad` answers it."""
        return name == "grad_fn" and node in self._inputs and not self._inputs[node].requires_grad

    def _on_pass(self, run: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        self._unwatched(lambda: self._recorder.step.note_pass(engine.read_request(args, kwargs)))
        return self._run_pass, (run, args, kwargs), {}

    def _run_pass(self, run: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self._recorder.is_on:
            return run(*args, **kwargs)
        self._recorder.tape.open_passes += 1
        try:
            with engine.on_this_thread(), eager.with_function_modes([self, *self.modes]):
                return run(*args, **kwargs)
        except Exception as error:  # The caller may catch it, and no guard knows its cause.
            self._refuse(f"meets an error in a backward pass ({type(error).__name__})", is_transient=True)
            raise
        finally:
            self._recorder.tape.open_passes -= 1

    def _run(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        recorder = self._recorder
        args, recorder.next_args = recorder.next_args or args, None
        if func in recurrent.CELLS and self._unwatched(recurrent.stays_whole, func, args, kwargs):
            return self._unwatched(recurrent.run, func, args)
        if func in floats.MAKERS and recorder.floats.marked:  # It would fill its result unseen.
            func, args = torch.full, ((), *args)
        if func is floats.BATCH_NORM and recorder.floats.marked:
            func = floats.native_batch_norm
        data = [*args, *kwargs.values()]
        if func in INDEXINGS:
            data = list(args[1]) if isinstance(args[1], tuple) else [args[1]]
        recorder.lifts_tensors = self._monitor.unwatched(_has_listed_tensors, data)
        recorder.only_hands_on = (
            recorder.step.is_under_way
            and self._unwatched(floats.largest_for, func, flatten(data)) is not None
        )
        reads = len(recorder.reads)
        stays_whole = func is attention.FUNCTION and self._attention_stays_whole(args, kwargs)
        lent = recorder.spilling.lent
        if eager.is_of_an_extension(func):
            recorder.spilling.lent = lent + tensors_in(data)
        # Autograd would take the operator apart before the recorder saw it.
        with recorder.scope_of(func), eager.below_autograd() if stays_whole else NO_SCOPE:
            result = func(*args, **kwargs)
        recorder.spilling.lent = lent
        recorder.lifts_tensors = recorder.only_hands_on = False
        if func in CONVERSIONS and recorder.is_on and len(recorder.reads) == reads:
            self._refuse("makes a tensor of a list that holds tensors")
        return result

    def _attention_stays_whole(self, args: Any, kwargs: dict[str, Any]) -> bool:
        return bool(self._recorder.is_on and self._unwatched(attention.stays_whole, args, kwargs))

    def _check_account(self, name: str, operands: list[Any], result: Any, has_operators: bool) -> None:
        """Whether the operators that a function has called explain its result."""
        if not (results := tensors_in(result)):
            if not has_operators and name not in KNOWN_FACTS and result is not NotImplemented:
                self._refuse(f"depends on `{name}` of a tensor, which no guard checks")
        elif not TAKES_ONLY_A_DESCRIPTION.fullmatch(name) and self._recorder.unseen_reads.has_found_one(
            *mapped(flex.unbatched, (operands, results))
        ):
            self._refuse(f"calls {name}, which reads the values of a tensor unseen")

    def _source_of(self, tensor: Tensor) -> Node | None:
        """The input whose memory it is."""
        value = self._recorder.tape.value_of(tensor)
        return self._recorder.tape.source_of(value) if value else self._inputs.touch(tensor)

    def _note_offset(self, tensor: Tensor) -> None:
        if (source := self._source_of(tensor)) and source in self._inputs:
            self._inputs[source].needs_offset = True

    def _list(self, tensor: Tensor) -> Any:
        if hinted(tensor.numel()) > MOST_LISTED:
            self._refuse(f"makes a list of more than {MOST_LISTED} elements of a tensor")
            return tensor.tolist()
        self._monitor.blind_depth += 1
        try:
            return mapped(lambda item: item, self._recorder.read_value(Tensor.tolist, (tensor,), {}))
        finally:
            self._monitor.blind_depth -= 1
