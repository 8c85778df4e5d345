"""Makes a model run on smaller images than it is given. It stays of its own class, and keeps its layers' names."""

from math import gcd
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

_RESIZER = "_automc_resizer"
_SMALLEST_PATCH = 8
# Encoders and decoders halve an image up to five times, and need both of its sides to allow that.
_DEEPEST_STRIDE = 32
_MOST_EXTRA_TOKENS = 8

Size = tuple[int, int]


def is_image(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point()


def patch_size(model: nn.Module) -> int | None:
    """The side of a vision transformer's patches: its first convolution is as wide as its stride."""
    first = next((layer for layer in model.modules() if isinstance(layer, nn.Conv2d)), None)
    if first and first.kernel_size == first.stride and min(first.stride) >= _SMALLEST_PATCH:
        return max(first.stride)
    return None


def shrink_inside(model: nn.Module, side: int, crop: int = 100) -> None:
    """Edits `model`, perhaps again, to run with this shorter `side`, on the central `crop` percent of each side."""
    resizer = vars(model).get(_RESIZER)
    if resizer is None:
        resizer = _Resizer(patch_size(model), _stated_size(model))
        setattr(model, _RESIZER, resizer)
        model.register_forward_pre_hook(resizer.shrink_inputs, with_kwargs=True)
        model.register_forward_hook(resizer.enlarge_outputs)
    resizer.side, resizer.crop = side, crop
    if resizer.stated:
        _set_input_size(model, resizer.size_for(resizer.stated))


class _Resizer:
    """A model's hooks, and their settings.

    It is bilinear with no antialiasing, which ONNX Runtime computes three times as fast, and which scores no worse.
    """

    def __init__(self, patch: int | None, stated: Size | None) -> None:
        self.patch, self.stated = patch, stated
        self.side, self.crop = 0, 100
        self._input_size: Size = (0, 0)

    def size_for(self, given: Size) -> Size:
        """The longer side keeps its proportion, as nearly as the model's patches or strides allow."""
        # A power of two that is small enough beside the image not to distort it.
        stride = min(1 << max(self.side.bit_length() - 3, 0), _DEEPEST_STRIDE)
        unit = self.patch or gcd(self.side, *given, stride)
        height, width = (round(length * self.side / min(given) / unit) * unit for length in given)
        return height, width

    def shrink_inputs(self, _model: nn.Module, args: Any, kwargs: Any) -> Any:
        return tree_map_only(is_image, self._shrunk, (args, kwargs))

    def enlarge_outputs(self, _model: nn.Module, _args: Any, outputs: Any) -> Any:
        # A crop is offered only where no output is dense, and the others may be of a class that cannot be rebuilt.
        if self.crop == 100 and any(map(self._is_dense, tree_leaves(outputs))):
            return tree_map_only(self._is_dense, self._enlarged, outputs)
        return outputs

    def _shrunk(self, images: Tensor) -> Tensor:
        self._input_size = _sides(images)
        size = self.size_for(self._input_size)
        if self.crop < 100:
            kept = (
                max(round(length * self.crop / 100), least)
                for length, least in zip(self._input_size, size, strict=True)
            )
            rows, columns = (
                slice((length - part) // 2, (length + part) // 2)
                for length, part in zip(self._input_size, kept, strict=True)
            )
            images = images[:, :, rows, columns]
        if _sides(images) == size:
            return images
        return F.interpolate(images, size, mode="bilinear")

    def _is_dense(self, output: object) -> bool:
        """A stack of maps, or one map at the input's own size, as a depth is."""
        if not isinstance(output, Tensor) or not output.is_floating_point():
            return False
        if output.ndim == 3:
            return _sides(output) == self.size_for(self._input_size)
        return output.ndim == 4 and min(_sides(output)) > 1

    def _enlarged(self, maps: Tensor) -> Tensor:
        lengths = zip(_sides(maps), self._input_size, self.size_for(self._input_size), strict=True)
        size = [round(length * given / shrunk) for length, given, shrunk in lengths]
        if maps.ndim == 3:
            return F.interpolate(maps[:, None], size, mode="bilinear")[:, 0]
        return F.interpolate(maps, size, mode="bilinear")


def _sides(images: Tensor) -> Size:
    """The height and the width as plain numbers, which an exported graph holds as constants."""
    return int(images.shape[-2]), int(images.shape[-1])


def _stated_size(model: nn.Module) -> Size | None:
    """The size that a transformer was built for: `img_size` in timm, `image_size` in torchvision and Hugging Face."""
    for module in model.modules():
        size = vars(module).get("img_size") or vars(module).get("image_size")
        if isinstance(size, int):
            return size, size
        if isinstance(size, tuple | list) and len(size) == 2:
            return size[0], size[1]
    return None


def _set_input_size(model: nn.Module, size: Size) -> None:
    """Resamples the position embeddings (Dosovitskiy et al., 2021), and restates the size wherever it is checked."""
    own: Any = next((module for module in model.modules() if hasattr(module, "set_input_size")), None)
    if own is not None:  # timm's, which also knows windows and rotary tables.
        own.set_input_size(img_size=size)
        return
    patch, stated = patch_size(model), _stated_size(model)
    if not patch or not stated:
        return
    old, new = ((height // patch, width // patch) for height, width in (stated, size))
    lost = old[0] * old[1] - new[0] * new[1]
    for name, table in model.named_parameters():
        if "pos" in name and table.ndim > 1 and 0 <= table.shape[-2] - old[0] * old[1] <= _MOST_EXTRA_TOKENS:
            table.data = _resampled(table.data, old, new)
    for module in model.modules():
        for name, value in list(vars(module).items()):
            if name in ("img_size", "image_size") and value:
                setattr(module, name, size[0] if isinstance(value, int) else size)
            elif name in ("num_patches", "num_positions", "seq_length") and isinstance(value, int):
                setattr(module, name, value - lost)
        if isinstance(module, nn.Embedding):
            module.num_embeddings = len(module.weight)
        places = getattr(module, "position_ids", None)
        if isinstance(places, Tensor):
            module.position_ids = torch.arange(places.shape[-1] - lost).expand(*places.shape[:-1], -1)


def _resampled(table: Tensor, old: Size, new: Size) -> Tensor:
    """A position table for another grid. The rows of the class token and its like come first, and stay."""
    rows = table.reshape(table.shape[-2:])
    extra, grid = rows.tensor_split([len(rows) - old[0] * old[1]])
    grid = F.interpolate(grid.T.reshape(1, -1, *old), new, mode="bicubic", antialias=True)
    return torch.cat([extra, grid.flatten(2)[0].T]).reshape(*table.shape[:-2], -1, table.shape[-1])
