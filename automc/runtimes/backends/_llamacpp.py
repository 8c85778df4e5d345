"""llama.cpp, which runs the GGUF files of language models."""

from importlib.metadata import version
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from automc.core import GGUF, ModelFile
from automc.runtimes.backends._runner import Feed, Runner
from automc.runtimes.backends._runtime import Runtime
from automc.runtimes.gguf import LlamaSession, llama

PROMPT_TOKENS = 64
"""The length of the prompt that is timed, and of the text over which generating is."""


def timed_tokens(count: int = 1) -> Tensor:
    """The batch that a GGUF file is timed on: one generated token, or a prompt."""
    return torch.zeros(1, count, dtype=torch.int64)


class LlamaCpp(Runtime):
    """The llama.cpp runtime, whose files are written as GGUF and not converted from ONNX."""

    file_name = GGUF

    def version(self) -> str:
        on_a_gpu = ", on a GPU" if llama().llama_supports_gpu_offload() else ""
        return f"llama.cpp from llama-cpp-python {version('llama-cpp-python')}{on_a_gpu}"

    def load(self, file: ModelFile, threads: int, batch: Any) -> Runner:
        return _Generator(LlamaSession(file, threads, PROMPT_TOKENS))


class _Generator(Runner):
    """A runner for timing: each run adds its tokens to one text, as generating does."""

    def __init__(self, session: LlamaSession) -> None:
        super().__init__(["tokens"], 1)
        self._session = session

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        return [self._session.extend(feed["tokens"][0].tolist()).numpy()]
