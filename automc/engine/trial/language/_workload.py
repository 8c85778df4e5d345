"""What every trial of a language model needs, as one value that is sent to each worker once."""

from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from automc.config import Config
from automc.core import F16, GGML_TYPES, Artifact, InputError, Manifest, Metrics, ModelFile, Policy
from automc.data import DiskCache, available_memory
from automc.models.language import Decoder, Weights
from automc.runtimes.gguf import GgufFormat, LlamaSession
from automc.search_spaces import TensorTypes, TypeSpace
from automc.store import StoredMatrix
from automc.tasks import LanguageModelling, ScoredText, TokenScores

# Writing text needs every weight at hand, which may take this share of the memory.
_RESIDENT_SHARE = 0.15


def products_dtype(config: Config, device: str) -> torch.dtype:
    """The precision of the matrix products in PyTorch."""
    if config.train.precision == "float16":
        raise InputError("train.precision: a language model's activations can overflow float16. Use bfloat16")
    if config.train.precision != "auto":
        return getattr(torch, config.train.precision)
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def free_memory(device: str) -> int:
    return torch.cuda.mem_get_info()[0] if device == "cuda" else available_memory()


def held_in_memory(decoder: Decoder) -> Decoder | None:
    """The decoder with all its weights converted and at hand, if there is room for that."""
    if decoder.layout.params() * decoder.dtype.itemsize > _RESIDENT_SHARE * free_memory(decoder.device):
        return None
    tensors = {name: decoder.tensor(name) for name in decoder.layout.shapes}
    return Decoder(decoder.layout, tensors.__getitem__, decoder.dtype, decoder.device)


@dataclass(frozen=True)
class LanguageBaseline:
    """What was measured of the original, as a file in F16."""

    metrics: Metrics
    hardware: str


@dataclass(frozen=True)
class LanguageWorkload:
    """The model's matrices in every type, its text, and its baseline."""

    trains_alone: ClassVar[bool] = True

    config: Config
    task: LanguageModelling
    space: TypeSpace
    format: GgufFormat
    vectors: dict[str, Tensor]
    """The norms and the biases."""
    head: Tensor
    """The original's."""
    train: Tensor
    validation: ScoredText
    openings: list[list[int]]
    words: Tensor
    """These two begin the texts that the model writes itself."""
    manifest: Manifest
    files: dict[str, ModelFile]
    baseline: LanguageBaseline
    disk_cache: DiskCache | None = None
    matrices: dict[str, dict[str, StoredMatrix]] = field(default_factory=dict)
    """Where each lies in `disk_cache`, by module and type."""

    def tensors(self, types: TensorTypes) -> Weights:
        """Reads a file's tensors: each matrix as its packed rows."""

        def fetch(name: str) -> Tensor:
            if name in self.vectors:
                return self.vectors[name]
            module = name.removesuffix(".weight")
            rows, columns = self.space.layout.matrices[module]
            packed = torch.empty(rows, GGML_TYPES[types[module]].row_bytes(columns), dtype=torch.uint8)
            assert self.disk_cache
            start = self.matrices[module][types[module]].offset
            self.disk_cache.read([start], packed.numel(), packed.numpy().reshape(-1).data)
            return packed

        return fetch

    def teacher(self, device: str) -> Decoder:
        fetch = self.tensors(dict.fromkeys(self.matrices, F16))

        def weights(name: str) -> Tensor:
            return fetch(name) if name in self.vectors else fetch(name).view(torch.float16)

        return Decoder(self.space.layout, weights, products_dtype(self.config, device), device)

    def scores(self, file: ModelFile, threads: int, text: ScoredText | None = None) -> TokenScores:
        """Scores a file with llama.cpp, on the validation text unless another is given."""
        text = text or self.validation
        session = LlamaSession(file, threads, text.windows.shape[1])
        return self.task.evaluate(session.logits, text, self.head.to(products_dtype(self.config, "cpu")))

    def artifact(self, file: ModelFile, policy: Policy) -> Artifact:
        return Artifact(file, file, policy, self.manifest, self.files)
