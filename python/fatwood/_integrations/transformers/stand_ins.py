"""Takes the place of the methods to which `generate` hands over, and says why if they must run after all."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from fatwood._capture import scope
from fatwood._diagnostics import uncompiled
from fatwood._integrations.transformers import helpers, scans

OTHER_WAYS = {"_beam_search": "uses beam search", "_assisted_decoding": "uses assisted decoding"}

Method = Callable[..., Any]


def install() -> None:
    scope.loops["transformers"] = _Generate()
    scope.pipelines["transformers.pipelines.base"] = "Pipeline"
    helpers.install()


class _Generate:
    def is_started_by(self, function: Any) -> bool:
        """PEFT's models and others pass both the attribute and the call on to a model of transformers."""
        owner = getattr(function, "__self__", None)
        return getattr(function, "__name__", "") == "generate" and hasattr(owner, "generation_config")

    def stand_ins(self) -> list[scope.StandIn]:
        found = helpers.stand_ins() + scans.stand_ins()
        for module, owner, name, make in STAND_INS:
            kind: Any = getattr(sys.modules.get(module), owner, None)
            method = vars(kind).get(name) if kind else None
            if getattr(method, "__module__", None) == module and not hasattr(method, "__wrapped__"):
                found.append((kind, name, make(method)))  # Or else something has taken its place already.
        return found


@functools.cache
def _decoding(method: Method) -> Method:
    @functools.wraps(method)
    def decode(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not (group := scope.group_for_a_loop()):
            return method(model, *args, **kwargs)
        from fatwood._integrations.transformers.beams import sharing_the_encoder
        from fatwood._integrations.transformers.processors import UnsuitableError
        from fatwood._integrations.transformers.request import Request
        from fatwood._integrations.transformers.sampling import sample

        try:
            if reason := OTHER_WAYS.get(method.__name__):
                raise UnsuitableError(reason)
            run = functools.partial(sample, group, Request(model, *args, **kwargs))
        except UnsuitableError as error:
            code = method.__code__
            reason = f"has its loop in Python, since it {error}"
            uncompiled.count("generate", reason, f"{code.co_filename}:{code.co_firstlineno}")
            run = functools.partial(method, model, *args, **kwargs)
        with sharing_the_encoder(kwargs):
            return run()

    return decode


@functools.cache
def _only_for_prompts(method: Method) -> Method:
    """It reads the tokens in order to warn of padding. A loop's are those that the model has chosen."""

    @functools.wraps(method)
    def warn(*args: Any, **kwargs: Any) -> None:
        if not scope.thread.loop:
            method(*args, **kwargs)

    return warn


STAND_INS = [
    *(
        ("transformers.generation.utils", "GenerationMixin", name, _decoding)
        for name in ("_sample", *OTHER_WAYS)
    ),
    (
        "transformers.modeling_utils",
        "PreTrainedModel",
        "warn_if_padding_and_no_attention_mask",
        _only_for_prompts,
    ),
]
