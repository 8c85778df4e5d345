"""GGUF files: their blocks and their metadata, and writing, reading and running them."""

from automc.runtimes.gguf._blocks import Blocks, as_f16, block_scales, pack, unpack
from automc.runtimes.gguf._file import GgufFormat
from automc.runtimes.gguf._library import llama
from automc.runtimes.gguf._metadata import gguf_format
from automc.runtimes.gguf._presets import nearest_preset, preset_file
from automc.runtimes.gguf._session import LlamaSession

__all__ = [
    "Blocks",
    "GgufFormat",
    "LlamaSession",
    "as_f16",
    "block_scales",
    "gguf_format",
    "llama",
    "nearest_preset",
    "pack",
    "preset_file",
    "unpack",
]
