"""PyTorch's part of the table of native functions. Any that it does not cover is an effect."""

import re
import types
from collections.abc import Callable
from typing import Any

import torch

C: Any = torch._C

# All that these do goes through the dispatcher or past a function mode, where a recording sees it.
OPERATOR_MODULES = (
    *("torch._ops.", "torch._C._fft", "torch._C._linalg", "torch._C._nested", "torch._C._nn"),
    *("torch._C._sparse", "torch._C._special", "torch._C._return_types", "torch.return_types"),
)
OPERATOR_OWNERS = ("_VariableFunctionsClass.", "TensorBase.", "_TensorBase.")
VALUE_CLASSES = (C.TensorBase, C._FunctionBase, torch.Size, torch.dtype, torch.device)

PURE = frozenset(
    """
    _are_functorch_transforms_active _cuda_init _current_autograd_node _current_graph_task_id
    _disabled_torch_function_impl _get_dispatch_mode _get_dispatch_stack_at _get_function_stack_at
    _get_obj_in_tls _get_operation_overload _get_schema _group_tensors_by_device_and_dtype
    _has_torch_function _has_torch_function_unary
    _has_torch_function_variadic _infer_size _is_checkpoint_valid _is_key_in_tls _is_torch_function_enabled
    _is_torch_function_mode_enabled _is_tracing _jit_get_operation _len_torch_dispatch_stack
    _len_torch_function_stack _log_api_usage_once _parse_to _top_saved_tensors_default_hooks is_grad_enabled
    is_inference_mode_enabled name peek_interpreter_stack register_hook register_prehook run_backward
    _make_saved_tensor _remove_obj_from_tls _stash_obj_in_tls unpack unwrap_if_dead
    """.split()
)

# These come in pairs around a block, and only steer which operators run in it. `eager.ambient_probes` shows
# whether each pair was complete.
PAIRED = frozenset(
    """
    __enter__ __exit__ __init__ _pop_saved_tensors_default_hooks _pop_torch_function_stack
    _push_on_torch_function_stack _push_saved_tensors_default_hooks _set_grad_enabled
    autocast_decrement_nesting autocast_increment_nesting clear_autocast_cache
    """.split()
)

# For each, the function that takes all but its last argument and tells what it has been set to.
SWITCHES = {
    "_set_fwd_grad_enabled": "_is_fwd_grad_enabled",
    "_set_multithreading_enabled": "_is_multithreading_enabled",
    "_set_sdp_priority_order": "_get_sdp_priority_order",
    **{
        f"_set_sdp_use_{kind}": f"_get_{kind}_sdp_enabled"
        for kind in ("cudnn", "fa3", "fa4", "flash", "math", "mem_efficient", "overrideable")
    },
    **{f"set_autocast_{part}enabled": f"is_autocast_{part}enabled" for part in ("", "cpu_", "cache_")},
    **{f"set_autocast_{part}dtype": f"get_autocast_{part}dtype" for part in ("", "cpu_", "gpu_")},
    **dict.fromkeys(("_cuda_exchangeDevice", "_cuda_maybeExchangeDevice"), "_cuda_getDevice"),
}

GETTER = re.compile(
    r"_?((accelerator(_hooks)?|cuda|dispatch|jit|mps|mtia|xpu)_)?(can|get|has|is)[_A-Z]"
    r"|initial_seed$|_autocast_supported_devices$|_check_sparse_tensor_invariants$"
)

# Whatever of PyTorch's these modules call only brings an operator to its kernel.
DISPATCHERS = ("torch._library.", "torch._ops.", "torch.overrides.")

# These know nothing of fakes and symbols, and so are treated as the user's code is.
CLIENTS = (
    "torch.amp.grad_scaler.",
    "torch.nn.utils.clip_grad.",
    "torch.optim.",
    "torch.utils._foreach_utils.",
)

# These Python functions look an operator up once, and keep it. Those of an optimizer only ask whether a CUDA
# graph is being captured, which the guards of a training step check.
LOOKUPS = frozenset(
    [
        ("torch._ops", "__getattr__"),
        ("torch._ops", "_get_dispatch"),
        ("torch._library.simple_registry", "find_torch_dispatch_rule"),
        ("torch._dynamo.decorators", "disable"),
        ("typing_extensions", "_has_generic_or_protocol_as_origin"),  # A new annotation looks at its callers.
        ("torch.optim.optimizer", "_accelerator_graph_capture_health_check"),
        ("torch.optim.optimizer", "_cuda_graph_capture_health_check"),
    ]
)


def is_static_method(native: Any) -> bool:
    return str(native.__qualname__).startswith(OPERATOR_OWNERS)


def is_pure(native: Any, module: str, definer: type | None) -> bool:
    if definer and issubclass(definer, torch.Stream):
        return False
    is_operator = module.startswith(OPERATOR_MODULES) or is_static_method(native) or definer in VALUE_CLASSES
    reads_a_state = (
        definer is torch.Generator and native.__name__ == "get_state"
    )  # No guard knows the result.
    steers_dynamo = module.startswith("torch._C._dynamo")
    return (
        is_operator or steers_dynamo or reads_a_state or native.__name__ in PURE or native.__name__ in PAIRED
    )


def is_dispatching(frame: types.FrameType) -> bool:
    """Whether it only brings an operator to its kernel. That may raise the version of an operand."""
    if frame.f_back and frame.f_code is torch.autograd.graph.increment_version.__code__:
        frame = frame.f_back
    return f"{frame.f_globals.get('__name__')}.".startswith(DISPATCHERS)


def is_own_lock(lock: Any) -> bool:
    """Torch 2.11 takes it to set the state of a GPU's generator, as every checkpoint does."""
    return lock is torch.cuda._initialization_lock


def getter_of(switch: Any) -> Callable[..., Any]:
    getter: Callable[..., Any] = getattr(C, SWITCHES[switch.__name__])
    return getter


def runs_the_engine(native: Any, owner: Any) -> bool:
    return isinstance(owner, C._ImperativeEngine) and native.__name__ == "run_backward"


def changes_the_class(native: Any) -> bool:
    """These two give a tensor's memory a new object, and hide that from every mode."""
    return native.__name__ in ("_make_subclass", "as_subclass")


def applies_a_custom_function(native: Any, definer: type | None) -> bool:
    """This is the one way into autograd's graph that no function mode sees."""
    return definer is C._FunctionBase and native.__name__ == "apply"
