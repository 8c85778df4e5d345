"""A GGUF file that is open in llama.cpp."""

import ctypes
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from automc.core import AutomcError, ModelFile
from automc.runtimes.gguf._file import on_disk
from automc.runtimes.gguf._library import captured_log, failure, llama

_TOKENS_AT_ONCE = 256


class LlamaSession:
    """One model, with room for one sequence of `context` tokens. With a context of 0, only its vocabulary is read."""

    def __init__(self, file: ModelFile, threads: int, context: int) -> None:
        library = self._library = llama()
        file = on_disk(file)
        settings = library.llama_model_default_params()
        # A mapped file would stay in memory beside the repacked copy of its weights.
        settings.vocab_only, settings.load_mode = not context, library.LLAMA_LOAD_MODE_NONE
        # Builds for AMX die of an illegal instruction on some machines when they run repacked weights.
        settings.use_extra_bufts = b"AMX_INT8 = 1" not in library.llama_print_system_info()
        self._context, self._room, self.length = None, context, 0
        with captured_log() as log:
            self._model = library.llama_model_load_from_file(str(file.source).encode(), settings)
            if self._model and context:
                options = library.llama_context_default_params()
                options.n_ctx, options.n_threads, options.n_threads_batch = context, threads, threads
                options.n_batch = options.n_ubatch = _TOKENS_AT_ONCE
                self._context = library.llama_init_from_model(self._model, options)
        self._batch = library.llama_batch_init(_TOKENS_AT_ONCE, 0, 1)
        weakref.finalize(self, _free, self._model, self._context, self._batch).atexit = False
        if not self._model or (context and not self._context):
            raise AutomcError(failure(log))
        self._vocabulary = library.llama_model_get_vocab(self._model)
        self._size = library.llama_vocab_n_tokens(self._vocabulary)

    def tokenize(self, text: str) -> list[int]:
        """The text's token ids, with BOS if the file asks for it."""
        content = text.encode()
        ids = (ctypes.c_int32 * (len(content) + 8))()
        return ids[: self._library.llama_tokenize(self._vocabulary, content, len(content), ids, len(ids), True, True)]

    def logits(self, tokens: Tensor, first: int = 0) -> Iterator[Tensor]:
        """The logits of a new sequence, at every position from `first`, in parts."""
        self._clear()
        for part in tokens.split(_TOKENS_AT_ONCE):
            wanted = min(self.length + len(part) - first, len(part))
            logits = self._decode(part.tolist(), max(wanted, 1))
            if wanted > 0:
                yield logits

    def extend(self, tokens: Sequence[int]) -> Tensor:
        """The logits after these further tokens. A sequence that has no room for them starts again."""
        if self.length + len(tokens) > self._room:
            self._clear()
        return self._decode(tokens, 1)

    def _clear(self) -> None:
        self._library.llama_memory_clear(self._library.llama_get_memory(self._context), False)
        self.length = 0

    def _decode(self, tokens: Sequence[int], outputs: int) -> Tensor:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at], batch.logits[at] = token, self.length + at, at >= len(tokens) - outputs
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
        if code := self._library.llama_decode(self._context, batch):
            raise AutomcError(f"llama.cpp failed to decode, with the code {code}")
        self.length += len(tokens)
        logits = self._library.llama_get_logits(self._context)
        return torch.from_numpy(np.ctypeslib.as_array(logits, (outputs, self._size))).clone()


def _free(model: Any, context: Any, batch: Any) -> None:
    library = llama()
    with captured_log():
        library.llama_batch_free(batch)
        if context:
            library.llama_free(context)
        if model:
            library.llama_model_free(model)
