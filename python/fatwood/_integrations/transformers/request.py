"""What `generate` asks of its loop, put in a form that one recording can serve for many calls."""

from typing import Any

import torch
import transformers
from transformers.generation import utils

from fatwood._generation import noise
from fatwood._integrations.transformers.processors import (
    Filter,
    UnsuitableError,
    name_in_transformers,
    translated,
)

# The loop follows the private methods of `GenerationMixin` as they have been since it could defer its stop
# check.
IS_RECENT = hasattr(utils, "DeferredStopCheck")


class Request:
    """It takes the arguments of `GenerationMixin._sample`, and may raise `UnsuitableError`."""

    def __init__(
        self,
        model: Any,
        /,
        input_ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        synced_gpus: bool = False,
        streamer: Any = None,
        **model_kwargs: Any,
    ) -> None:
        self.model, self.prompt, self.config = model, input_ids, generation_config
        self.streamer, self.model_kwargs = streamer, model_kwargs
        device = input_ids.device
        if not IS_RECENT:
            raise UnsuitableError(f"is that of transformers {transformers.__version__}, which is too old")
        if synced_gpus:
            raise UnsuitableError("keeps in step with other processes")
        if input_ids.dim() != 2 or device.type not in ("cpu", "cuda"):
            raise UnsuitableError(f"has tokens of {input_ids.dim()} dimensions on {device.type}")
        if generation_config.do_sample and not noise.follows_multinomial(device, torch.multinomial):
            raise UnsuitableError("samples with a `torch.multinomial` that Fatwood does not know")
        self._given = logits_processor, stopping_criteria
        for given in self._given:
            if not name_in_transformers(given):
                raise UnsuitableError(f"uses a {type(given).__name__}")
        self.translate()

    @property
    def may_meddle(self) -> bool:
        """Whether there is a streamer that could change the model or the processors."""
        return self.streamer is not None and not name_in_transformers(self.streamer, "put")

    def _attributes(self) -> list[Any]:
        return [value for given in self._given for item in given for value in vars(item).values()]

    def has_changed(self) -> bool:
        """Since it was last translated."""
        return list(map(id, self._attributes())) != list(map(id, self._translated_from))

    def translate(self) -> None:
        processors, criteria = self._given
        self.processors = [translated(processor, self.prompt.device) for processor in processors]
        self._read_criteria(criteria, self.prompt.device)
        self._translated_from = self._attributes()

    def _read_criteria(self, criteria: Any, device: torch.device) -> None:
        lengths, ends = [], []
        for criterion in criteria:
            if name_in_transformers(criterion) == "MaxLengthCriteria":
                lengths.append(criterion.max_length)
            elif name_in_transformers(criterion) == "EosTokenCriteria":
                ends.append(criterion.eos_token_id.to(device).flatten())
            else:
                raise UnsuitableError(f"uses the stopping criterion {type(criterion).__name__}")
        self.padding = self.config._pad_token_tensor
        if not lengths or (ends and self.padding is None):
            raise UnsuitableError("has no greatest length, or no padding token")
        self.most_length: int = min(lengths)
        self.end_tokens = torch.cat(ends) if ends else None

    def wants(self, output: str) -> bool:
        return bool(self.config.return_dict_in_generate and getattr(self.config, f"output_{output}"))

    @property
    def kind(self) -> tuple[Any, ...]:
        """Requests of different kinds can never share a recording."""
        return (
            *(
                processor if isinstance(processor, Filter) else type(processor)
                for processor in self.processors
            ),
            *map(self.wants, ("scores", "logits", "attentions", "hidden_states")),
            bool(self.config.do_sample),
            bool(self.model_kwargs.get("use_cache")),
            self.end_tokens is None,
            len(self.prompt) == 1,
        )
