"""llama.cpp's own quantizations, made by its own quantizer, with an importance matrix."""

import ctypes
import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from automc.core import AutomcError, ModelFile
from automc.runtimes.gguf._file import scratch_file
from automc.runtimes.gguf._library import captured_log, failure, llama

PRESETS = "Q2_K", "Q3_K_S", "Q3_K_M", "IQ4_XS", "Q4_K_S", "Q4_K_M", "Q5_K_S", "Q5_K_M", "Q6_K", "Q8_0"
"""From the least exact to the most."""
# Where rows take no K-quants, the lowest presets save almost nothing, and would be a flattering reference.
_HARDLY_LARGER = 1.04
_BUFFER_BYTES = 2**28


def nearest_preset(original: ModelFile, size_bytes: float) -> str:
    """The preset whose file of an F16 model is nearest to that size, or a more exact one that is hardly larger."""

    def size_of(preset: str) -> float:
        log = "".join(_quantize(original, scratch_file(), _settings(preset, dry_run=True)))
        before, after = (float(each) * 2**20 for each in re.findall(r"(?:model|quant) size\s*=\s*([\d.]+) MiB", log))
        return original.size_bytes - before + after

    sizes = {preset: size_of(preset) for preset in PRESETS}
    nearest = min(sizes.values(), key=lambda size: abs(size - size_bytes))
    return next(preset for preset in reversed(PRESETS) if sizes[preset] <= _HARDLY_LARGER * nearest)


def preset_file(original: ModelFile, preset: str, importance: Mapping[str, Tensor], threads: int) -> ModelFile:
    """The model as llama.cpp's own quantizer writes it for a preset.

    `importance` holds each input's mean square, by llama.cpp's name for the tensor.
    """
    file, rows = scratch_file(), {name.encode(): values.float().contiguous() for name, values in importance.items()}
    entry, floats = llama().llama_model_imatrix_data, ctypes.POINTER(ctypes.c_float)
    entries = [entry(name, ctypes.cast(values.data_ptr(), floats), len(values)) for name, values in rows.items()]
    # An empty entry ends the list.
    _quantize(original, file, _settings(preset, nthread=threads, imatrix=(entry * (len(entries) + 1))(*entries)))
    return file


def _settings(preset: str, **others: Any) -> Any:
    settings = llama().llama_model_quantize_default_params()
    settings.ftype, settings.max_buf_size = getattr(llama(), f"LLAMA_FTYPE_MOSTLY_{preset}"), _BUFFER_BYTES
    for name, value in others.items():
        setattr(settings, name, value)
    return settings


def _quantize(original: ModelFile, result: ModelFile, settings: Any) -> list[str]:
    paths = (str(file.source).encode() for file in (original, result))
    with captured_log() as log:
        if llama().llama_model_quantize(*paths, ctypes.byref(settings)):
            raise AutomcError(failure(log))
    return log
