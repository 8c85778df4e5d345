"""Writes and reads GGUF files. Outside this module, tensors have the checkpoint's names and order of rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from automc.core import F16, GGML_TYPES, DecoderLayout, InputError, ModelFile, block_of, renumbered
from automc.data import shared_file

Metadata = dict[str, Any]
"""The argument of each of `GGUFWriter`'s `add_` methods, by the rest of its name."""

# What llama.cpp calls a file that is mostly of one type.
_FILE_TYPES = {"Q3_K": "Q3_K_M", "Q4_K": "Q4_K_M", "Q5_K": "Q5_K_M"}


@dataclass(frozen=True)
class _ScratchFile(ModelFile):
    """A temporary file, which lasts as long as this value."""

    handle: IO[bytes] = field(repr=False)


def scratch_file() -> ModelFile:
    handle, path = shared_file()
    return _ScratchFile(Path(path), handle)


def on_disk(file: ModelFile) -> ModelFile:
    """llama.cpp opens only paths, and a file from another node comes as bytes."""
    if isinstance(file.source, Path):
        return file
    scratch = scratch_file()
    Path(str(scratch.source)).write_bytes(file.source)
    return scratch


def open_writer(file: ModelFile, architecture: str, metadata: Metadata, blocks: int) -> Any:
    import gguf

    writer = gguf.GGUFWriter(str(file.source), architecture)
    writer.add_block_count(blocks)
    for key, value in metadata.items():
        getattr(writer, f"add_{key}")(value)
    return writer


@dataclass(frozen=True)
class GgufFormat:
    """All of a model's GGUF file but its weights."""

    architecture: str
    layout: DecoderLayout
    metadata: Metadata
    rope_factors: tuple[float, ...] = ()
    """What llama.cpp divides its own rotary frequencies by."""

    def write(self, types: Mapping[str, str], fetch: Callable[[str], Tensor]) -> ModelFile:
        """A file with the modules of `types`. `fetch` gives a matrix's packed rows, or a vector, one at a time."""
        import gguf

        file, names = scratch_file(), self.names(types)
        writer = open_writer(file, self.architecture, self.metadata, len({block_of(name) for name in types} - {None}))
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{self._main_type(types)}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        for name, stored_name in names.items():
            shape = self.layout.shapes[name]
            if type_name := types.get(name.removesuffix(".weight")):
                packed = shape[0], GGML_TYPES[type_name].row_bytes(shape[1])
                kind = gguf.GGMLQuantizationType[type_name]
                writer.add_tensor_info(stored_name, packed, np.dtype(np.uint8), prod(packed), kind)
            else:
                writer.add_tensor_info(stored_name, shape, np.dtype(np.float32), 4 * prod(shape))
        factors = np.array(self.rope_factors, np.float32)
        if len(factors):
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in names:
            tensor = fetch(name)
            tensor = tensor.float() if tensor.is_floating_point() else tensor
            writer.write_tensor_data(tensor[self._row_order(name)].numpy())
        if len(factors):
            writer.write_tensor_data(factors)
        writer.close()
        return file

    def read(self, file: ModelFile, removed: frozenset[int]) -> Iterator[tuple[str, str | None, Callable[[], Tensor]]]:
        """Each tensor's name, its type if it is a matrix, and a function that reads it as `write` takes it."""
        import gguf

        file = on_disk(file)
        path = str(file.source)
        try:
            stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
        except (ValueError, IndexError, KeyError) as error:
            raise InputError(f"{path} is damaged: {error}") from None
        modules = [name for name in self.layout.matrices if block_of(name) not in removed]
        for name, stored_name in self.names(dict.fromkeys(modules, F16)).items():
            tensor, shape = stored.get(stored_name), self.layout.shapes[name]
            if tensor is None or tuple(tensor.shape[::-1]) != shape:
                raise InputError(f"{path} is not of this model: it has no {stored_name} of shape {list(shape)}")

            def fetch(name: str = name, data: Any = tensor.data) -> Tensor:
                rows = torch.from_numpy(np.array(data))[self._row_order(name).argsort()]
                return rows.view(torch.uint8) if rows.ndim == 2 else rows

            yield name, tensor.tensor_type.name if len(shape) == 2 else None, fetch

    def names(self, types: Mapping[str, str]) -> dict[str, str]:
        """llama.cpp's name for each tensor that stays. The blocks are numbered again."""
        import gguf

        blocks = sorted({block for name in types if (block := block_of(name)) is not None})
        known = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.architecture.upper()], len(blocks))
        kept = (name for name in self.layout.shapes if block_of(name) in (None, *blocks))
        return {name: str(known.get_name(renumbered(name, blocks), (".weight", ".bias"))) for name in kept}

    def _row_order(self, name: str) -> Tensor:
        """llama.cpp's Llama rotates neighbouring channels of a head together, and transformers its two halves."""
        order = torch.arange(self.layout.shapes[name][0])
        if self.architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            return order.view(-1, 2, self.layout.head_size // 2).transpose(1, 2).flatten()
        return order

    def _main_type(self, types: Mapping[str, str]) -> str:
        def weights_in(type_name: str) -> int:
            return sum(prod(self.layout.matrices[name]) for name, each in types.items() if each == type_name)

        commonest = max(GGML_TYPES, key=weights_in)
        return _FILE_TYPES.get(commonest, commonest)
