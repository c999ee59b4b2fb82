"""What recording a real call asks of PyTorch: its modes, its ambient state and its autograd engine."""

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.utils._device
from torch._ops import OpOverload, OpOverloadPacket
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from fatwood._pytorch import autograd

C: Any = torch._C
Probe = tuple[Callable[..., Any], tuple[Any, ...]]

COMPOSITE = C.DispatchKey.CompositeImplicitAutograd

# A module finds its children in these, under names that may be computed.
MODULE_TABLES = ("_parameters", "_buffers", "_modules")

INCREMENTS_SEVERAL_VERSIONS = torch.__version__ >= "2.5"

# The first of these change only together with a module's hooks. The others matter only to gradients.
HOOK_DETAILS = (
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_forward_pre_hooks_with_kwargs",
)
BACKWARD_HOOKS = ("_backward_hooks", "_backward_pre_hooks")

# All the dicts and sets that a module makes for itself.
MODULE_CONTAINERS = frozenset(
    name for name, value in vars(torch.nn.Module()).items() if isinstance(value, dict | set)
)

# The method that runs a module's hooks and its `forward`.
MODULE_CALL = "_call_impl"

# The method that every optimizer calls after its step. It does nothing.
AFTER_STEP = "_optimizer_step_code"

# The modules of the decorators around an optimizer's step and around `clip_grad_norm_`.
DECORATORS = ("torch.optim.optimizer", "torch.nn.utils.clip_grad")

# The attribute that marks an optimizer's step which a scheduler has wrapped.
SCHEDULED_STEP = "_wrapped_by_lr_sched"

# The global of `torch` that lists the modules which it imports when they are first asked for.
LAZY_MODULES = "_lazy_modules"

# The methods and attributes of tensors that hand out memory, or depend on more than values and layout.
RAW_ACCESS = """
    __array__ __cuda_array_interface__ __deepcopy__ __dlpack__ __format__ __reduce_ex__ __repr__ _cdata
    _typed_storage _version apply_ const_data_ptr data_ptr is_set_to map2_ map_ numpy share_memory_ storage
    untyped_storage
"""

SYMBOLIC_MACHINERY = (
    *("torch._decomp.", "torch._dispatch.", "torch._meta_registrations.", "torch._prims", "torch._refs."),
    *("torch._subclasses.", "torch.fx.experimental.", "torch.utils._sympy."),
)

ITEM, CONVERSION = torch.ops.aten._local_scalar_dense.default, torch.ops.aten._to_copy.default

PUT_IN_PLACE = torch.ops.aten._index_put_impl_.default  # The gradient of indexing calls it.

SHORTAGES = (MemoryError, torch.cuda.OutOfMemoryError)

below_autograd = C._AutoDispatchBelowAutograd
without_tracking_views = C._AutoDispatchBelowADInplaceOrView
without_autocast = C._DisableAutocast
without_subclasses = C.DisableTorchFunctionSubclass
without_function_modes = C.DisableTorchFunction


class DispatchMode(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or the first operator would import Dynamo.


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """Takes every mode off the stacks for a while, but the one that sets the default device."""
    modes = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())][::-1]
    kept = [mode for mode in modes if _sets_device(mode)]
    for mode in kept:
        C._push_on_torch_function_stack(mode)
    try:
        with _disable_current_modes():
            yield
    finally:
        for _ in kept:
            C._pop_torch_function_stack()
        for mode in modes:
            C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def with_function_modes(modes: Sequence[TorchFunctionMode]) -> Iterator[None]:
    """Puts back those that PyTorch has taken off, as it does while a mode's handler runs."""
    missing = [mode for mode in modes if mode not in _function_modes()]
    for mode in missing:
        C._push_on_torch_function_stack(mode)
    try:
        yield
    finally:
        for _ in missing:
            C._pop_torch_function_stack()


def remove_modes(dispatch_mode: TorchDispatchMode, function_mode: TorchFunctionMode) -> bool:
    """Exits both, whatever has been entered since. It does nothing unless both are on their stacks."""
    dispatching = [C._get_dispatch_stack_at(n) for n in range(C._len_torch_dispatch_stack())]
    if dispatch_mode not in dispatching or function_mode not in _function_modes():
        return False
    above = [C._pop_torch_dispatch_stack(None) for _ in dispatching[dispatching.index(dispatch_mode) + 1 :]]
    dispatch_mode.__exit__(None, None, None)
    for mode in reversed(above):
        C._push_on_torch_dispatch_stack(mode)
    modes = [C._pop_torch_function_stack() for _ in range(C._len_torch_function_stack())]
    for mode in reversed(modes):
        if mode is not function_mode:
            C._push_on_torch_function_stack(mode)
    return True


def would_nest(frame: types.FrameType) -> bool:
    """For a frame that asks whether a tensor is nested: whether eager would go on to drop the padding.

    `TransformerEncoder` asks that last, does so only when no mode is active, and then gives zeros there.
    """
    if frame.f_code is not torch.nn.TransformerEncoder.forward.__code__:
        return False
    given = frame.f_locals
    tensors = (given["src"], *given["first_layer"].parameters())
    has_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    return given["mask"] is None and not has_gradients and not torch.is_autocast_enabled()


def enters_dynamo(frame: types.FrameType) -> bool:
    """Whether it is that of the wrapper which `torch.compile` puts round a function."""
    is_wrapper = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
    return is_wrapper and "callback" in frame.f_code.co_freevars and bool(frame.f_locals.get("callback"))


def is_from_dynamo(error: Exception) -> bool:
    return type(error).__module__.startswith("torch._dynamo.")


def _sets_device(mode: TorchFunctionMode) -> bool:
    return isinstance(mode, torch.utils._device.DeviceContext)


def _function_modes() -> list[Any]:
    return [C._get_function_stack_at(n) for n in range(C._len_torch_function_stack())]


def _default_devices() -> tuple[Any, ...]:
    return tuple(mode.device if _sets_device(mode) else None for mode in _function_modes())


def active_transform() -> str | None:
    """What is watching or rewriting this thread's operators, if anything is."""
    if C._len_torch_dispatch_stack() or None in _default_devices():
        return "a mode of PyTorch"
    if C._functorch.peek_interpreter_stack() is not None:
        return "a transform of torch.func"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "the tracer of TorchScript" if C._is_tracing() else None


def ambient_probes(*, uses_cuda: bool, uses_attention: bool) -> list[Probe]:
    """Calls whose results, beside its arguments, decide which operators a function runs."""
    calls = [C._len_torch_dispatch_stack, C._len_torch_function_stack, torch.is_grad_enabled]
    calls += [torch.is_inference_mode_enabled, C._is_any_autocast_enabled, torch.get_default_dtype]
    calls += [C._functorch.peek_interpreter_stack, C._is_tracing, C._get_deterministic_algorithms]
    probes: list[Probe] = [(vars(torch.autograd.forward_ad).get, ("_current_level",))]
    if C._len_torch_function_stack():
        calls.append(_default_devices)
    if C._is_any_autocast_enabled():
        getters = (torch.is_autocast_enabled, torch.get_autocast_dtype)
        probes += [(getter, (device,)) for getter in getters for device in ("cpu", "cuda")]
    if uses_cuda:
        precision = getattr(C, "_get_fp32_precision_getter", None)
        probes.append((precision, ("cuda", "matmul")) if precision else (C._get_cublas_allow_tf32, ()))
        calls += [C._cuda_getDevice, C._get_cudnn_enabled]
    if uses_attention:
        calls += [
            getattr(C, f"_get_{kind}_sdp_enabled") for kind in ("flash", "mem_efficient", "math", "cudnn")
        ]
    return [(call, ()) for call in calls] + probes


@functools.cache
def is_composite(target: OpOverload, device: str) -> bool:
    """Whether it only calls other operators. Autograd takes these apart, unless in inference mode."""
    has_kernel = functools.partial(C._dispatch_has_kernel_for_dispatch_key, target.name())
    own_kernels = (device.upper(), "CompositeExplicitAutograd")
    return bool(C._dispatch_has_kernel(target.name()) and has_kernel(COMPOSITE)) and not any(
        map(has_kernel, own_kernels)
    )


def call_parts(target: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return target._op_dk(COMPOSITE, *args, **kwargs)


def is_operator(target: object) -> bool:
    return isinstance(target, OpOverload)


def is_of_an_extension(function: object) -> bool:
    """Whether it is an operator that is not ATen's, with or without its overload."""
    is_operator = type(function) is OpOverload or type(function) is OpOverloadPacket
    return is_operator and not function.__module__.endswith(".aten")


def is_traceable_class(kind: type) -> bool:
    """Whether the operators on such a tensor are ATen's own."""
    return bool(kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__)  # type: ignore[attr-defined]


def has_function_override(kind: type) -> bool:
    return kind is not torch.Tensor and kind.__torch_function__ is not C._disabled_torch_function_impl  # type: ignore[attr-defined]


def is_wrapper_class(kind: type) -> bool:
    """Whether such a tensor has no memory of its own, and keeps its data in others, as torchao's do."""
    return not is_traceable_class(kind) and hasattr(kind, "__tensor_flatten__")


def awaits_a_subclass(types: Sequence[type]) -> bool:
    """For a function mode: whether one of these classes has yet to be given the call."""
    return any(map(has_function_override, types)) and C._is_torch_function_enabled()


def recast(tensor: torch.Tensor, kind: type) -> torch.Tensor:
    """An object of that class, with the same memory and no history."""
    made: torch.Tensor = C.TensorBase._make_subclass(kind, tensor)
    return made


def base_of(tensor: torch.Tensor) -> torch.Tensor | None:
    """What autograd takes it to be a view of."""
    return tensor._base


def mark_written(tensors: list[torch.Tensor]) -> None:
    """Lets autograd notice a write to something that it saved."""
    if INCREMENTS_SEVERAL_VERSIONS:
        torch.autograd.graph.increment_version(tensors)
        return
    for tensor in tensors:
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)


def leads_only_to(outputs: list[torch.Tensor], is_expected: Callable[[torch.Tensor], bool]) -> bool:
    """Whether every leaf that a backward pass would reach is one of those."""
    leaves = map(autograd.leaf_of, autograd.nodes_behind(output.grad_fn for output in outputs))
    return all(leaf is None or is_expected(leaf) for leaf in leaves)


def _watch_saved_tensor_hooks() -> Callable[[bool], Any]:
    """Before 2.8, nothing tells what is on top of their stack."""
    stacks = threading.local()
    push, pop = C._autograd._push_saved_tensors_default_hooks, C._autograd._pop_saved_tensors_default_hooks

    def push_and_note(*hooks: Any) -> None:
        push(*hooks)
        stacks.top = hooks, getattr(stacks, "top", None)

    def pop_and_note() -> None:
        pop()
        stacks.top = (getattr(stacks, "top", None) or (None, None))[1]

    vars(C._autograd).update({push.__name__: push_and_note, pop.__name__: pop_and_note})
    return lambda _: (getattr(stacks, "top", None) or (None,))[0]


# The hooks on saved tensors that are in force, or None.
saved_tensor_hooks: Callable[[bool], Any] = (
    getattr(C._autograd, "_top_saved_tensors_default_hooks", None) or _watch_saved_tensor_hooks()
)


def open_checkpoint() -> Any:
    """The checkpoint whose forward pass is running, or None. Its `recompute_fn` runs the code again."""
    pack = (saved_tensor_hooks(True) or [None])[0]
    if not getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    return pack.__closure__[pack.__code__.co_freevars.index("frame")].cell_contents


def is_in_a_checkpoint() -> bool:
    """In its forward pass, or while it recomputes that."""
    pack = (saved_tensor_hooks(True) or [None])[0]
    return getattr(pack, "__module__", None) == "torch.utils.checkpoint"


def _cell_inside(wrapper: Any) -> list[types.CellType]:
    """That in which one of PyTorch's decorators keeps the function that it wraps, if this is such."""
    names = getattr(getattr(wrapper, "__code__", None), "co_freevars", ())
    is_known = "func" in names and wrapper.__globals__.get("__name__") in DECORATORS
    return [wrapper.__closure__[names.index("func")]] if is_known else []


def clipping_cells() -> list[types.CellType]:
    return _cell_inside(torch.nn.utils.clip_grad_norm_)


def step_cells(kind: type = torch.optim.Optimizer) -> list[types.CellType]:
    """For each class of optimizer that has had an instance. Its hooks run around what the cell holds."""
    step = vars(kind).get("step")
    own = _cell_inside(step) if hasattr(step, "hooked") else []
    subclasses: list[type] = type.__subclasses__(kind)
    return own + [cell for subclass in subclasses for cell in step_cells(subclass)]


def identity_of(generator: torch.Generator) -> int:
    """Up to torch 2.4 at least, an operator's argument is a new Python object for the same generator."""
    return int(getattr(generator, "_cdata"))  # noqa: B009


def default_generators() -> list[torch.Generator]:
    return [torch.default_generator, *torch.cuda.default_generators]


def generator_of(device: torch.device) -> torch.Generator:
    return torch.default_generator if device.type == "cpu" else torch.cuda.default_generators[device.index]


@functools.cache
def count_forward_hooks(model: torch.nn.Module) -> int:
    """Those of the model, of its parts, and of all modules."""
    shared = torch.nn.modules.module
    own = sum(len(part._forward_hooks) + len(part._forward_pre_hooks) for part in model.modules())
    return own + len(shared._global_forward_hooks) + len(shared._global_forward_pre_hooks)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether a call of it does more than its `forward`."""
    names = ("_forward_hooks", "_forward_pre_hooks", *BACKWARD_HOOKS)
    return any(vars(module)[name] or vars(torch.nn.modules.module)[f"_global{name}"] for name in names)


def gives_no_tensor(target: OpOverload) -> bool:
    """Whether it has results, and all are Python values."""
    returns = target._schema.returns
    return bool(returns) and not any("Tensor" in str(result.type) for result in returns)
