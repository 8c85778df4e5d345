"""A language model's tokenizer and chat template."""

import json
from typing import Any

from automc.core import InputError, first_line
from automc.models.huggingface._checkpoint_files import find_file
from automc.models.huggingface._head import hub_args, transformers

_PLACEHOLDER = "Placeholder for the first question"


class LanguageTokenizer:
    """Turns texts and chats into token ids, as the checkpoint's own files say."""

    def __init__(self, name: str, args: dict[str, Any]) -> None:
        library = transformers()
        # A model's own tokenizer class may rebuild its pre-tokenizer, and so differ from what it was trained with.
        has_file = find_file(name, "tokenizer.json", args) is not None
        loader = library.PreTrainedTokenizerFast if has_file else library.AutoTokenizer
        try:
            self._tokenizer = loader.from_pretrained(name, trust_remote_code=False, **hub_args(args))
            self._backend = self._tokenizer.backend_tokenizer
        except Exception as error:  # The Rust library raises a bare Exception.
            raise InputError(f"model.source: {name}'s tokenizer cannot be loaded: {first_line(error)}") from None
        self._backend.no_truncation()
        self._backend.no_padding()
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise InputError(f"model.source: {name} has no tokenizer. Save the tokenizer into the same folder")
        self.special_ids = {role: getattr(self._tokenizer, f"{role}_token_id") for role in ("bos", "eos", "unk", "pad")}
        opening = self._backend.encode("a").ids[:1]
        self.opening: list[int] = opening if opening == [self.special_ids["bos"]] else []
        """What goes before every text: the BOS token, or nothing."""

    @property
    def chat_template(self) -> str | None:
        template = self._tokenizer.chat_template
        return template.get("default") if isinstance(template, dict) else template

    def description(self) -> dict[str, Any]:
        """The content of its `tokenizer.json`."""
        return json.loads(self._backend.to_str())

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def render_chat(self, messages: list[dict[str, Any]]) -> str:
        """Raises ValueError where there is no template, or where it refuses the messages."""
        if not self.chat_template:
            raise ValueError("the model has no chat template. Give texts instead of messages")
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False)
        except Exception as error:  # A template may raise anything.
            raise ValueError(f"the model's chat template refuses it: {first_line(error)}") from None

    def openings(self) -> list[list[int]]:
        """The ways in which the model's inputs begin: as a text and, if it has a template, as a chat."""
        try:
            chat = self.render_chat([{"role": "user", "content": _PLACEHOLDER}])
        except ValueError:
            return [self.opening]
        return [self.opening, self.encode(chat.partition(_PLACEHOLDER)[0])]

    def ordinary_ids(self) -> list[int]:
        added = self._backend.get_added_tokens_decoder()
        return sorted(set(self._backend.get_vocab().values()) - added.keys())
