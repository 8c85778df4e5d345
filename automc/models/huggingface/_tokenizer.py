from inspect import signature
from typing import Any

import numpy as np

from automc.core import InputError, first_line
from automc.models.huggingface._head import hub_args, transformers

_LONGEST_BY_DEFAULT = 512


class Tokenizer:
    """The tokenizer that comes with an `hf:` model, set to pad on the right and to truncate."""

    def __init__(self, name: str, model: Any, args: dict[str, Any], max_length: int | None) -> None:
        try:
            self._tokenizer = transformers().AutoTokenizer.from_pretrained(name, padding_side="right", **hub_args(args))
        except (OSError, ValueError) as error:
            raise InputError(f"model.source: {name} has no tokenizer: {first_line(error)}") from None
        if self._tokenizer.pad_token is None:
            raise InputError(f"model.source: the tokenizer of {name} has no token to pad with")
        positions = getattr(getattr(model, "config", None), "max_position_embeddings", None)
        limit = min(self._tokenizer.model_max_length, positions or self._tokenizer.model_max_length)
        if max_length and max_length > limit:
            raise InputError(f"data.max_length is {max_length}, but {name} takes at most {limit} tokens")
        self.max_length = max_length or min(limit, _LONGEST_BY_DEFAULT)
        self._takes_types = "token_type_ids" in signature(model.forward).parameters

    def __call__(self, *columns: list[str]) -> dict[str, np.ndarray]:
        settings = {"padding": True, "truncation": True, "max_length": self.max_length, "return_attention_mask": True}
        found = self._tokenizer(*columns, **settings, return_tensors="np")
        return {name: array for name, array in found.items() if name != "token_type_ids" or self._takes_types}

    def file(self) -> bytes:
        """tokenizer.json, which pads and truncates as the last call did."""
        return self._tokenizer.backend_tokenizer.to_str().encode()
