"""The adapter of a model that is given as an ONNX file."""

import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from automc.core import OPSET, InputError, first_line
from automc.models._adapter import BuildOptions, BuiltModel, ModelAdapter, are_close, tensors_in

_TOLERANCE = 1e-3
Shape = tuple[int | str, ...]


class OnnxModel(nn.Module):
    """A converted file. It takes the file's inputs in order or by name, and gives a list of its outputs."""

    def __init__(
        self, graph: nn.Module, inputs: dict[str, Shape], outputs: list[str], metadata: dict[str, str]
    ) -> None:
        super().__init__()
        self.graph, self.inputs, self.outputs, self.metadata = graph, inputs, outputs, metadata

    def forward(self, *args: Tensor, **kwargs: Tensor) -> list[Tensor]:
        _support_converter()
        return tensors_in(self.graph(*self.ordered(args, kwargs)))

    def ordered(self, args: Any, kwargs: Any) -> list[Tensor]:
        named = list(self.inputs)[len(args) :]
        if len(args) > len(self.inputs) or set(kwargs) != set(named):
            raise TypeError(f"the file's inputs are {', '.join(self.inputs)}")
        return [*args, *(kwargs[name] for name in named)]


class OnnxAdapter(ModelAdapter):
    """A converted ONNX file. The compressed file keeps its names, its free axes and its metadata."""

    has_own_names = True
    # The converted operators do read tensors, but for their shapes and axes.
    may_branch = False

    def __init__(self, model: OnnxModel) -> None:
        super().__init__(model)
        self.free_batch = _fixed_batch(model) is None

    @classmethod
    def accepts(cls, model: nn.Module) -> bool:
        return isinstance(model, OnnxModel)

    @staticmethod
    def build(name: str, options: BuildOptions, /, **args: Any) -> BuiltModel:
        from automc.models.onnx_files._convert import convert

        if args:
            raise InputError(f"model.args: an ONNX file takes no arguments, but has {', '.join(args)}")
        return BuiltModel(OnnxModel(*convert(name)))

    @staticmethod
    def check_against_source(name: str, model: Any, batch: Any) -> None:
        found, wanted = ModelAdapter(model).file_outputs(batch), _outputs_of_file(name, model, batch)
        for output, ours, theirs in zip(model.outputs, found, wanted, strict=True):
            if not are_close(ours, theirs, _TOLERANCE):
                advice = "" if _fixed_batch(model) is None else " Its batch size is fixed; export it with a free one."
                raise InputError(
                    f"model.source: converted to PyTorch, {name} gives another `{output}` than the file.{advice}"
                )

    def image_settings(self) -> dict[str, Any]:
        shape = next(iter(self.model.inputs.values()))
        if len(shape) != 4 or shape[1] not in (1, 3):
            return {}
        _, channels, height, width = shape
        if isinstance(height, str) or isinstance(width, str):
            return {"channels": channels}
        return {"channels": channels, "size": height if height == width else [height, width]}

    def input_names(self, batch: Any) -> list[str]:
        return list(batch) if isinstance(batch, dict) else list(self.model.inputs)

    def output_names(self, count: int) -> list[str]:
        return self.model.outputs

    def dynamic_axes(self, batch: Any) -> dict[str, dict[int, str]]:
        return {
            name: {axis: size for axis, size in enumerate(shape) if axis and isinstance(size, str)}
            for name, shape in self.model.inputs.items()
        }

    def metadata(self, batch: Any) -> dict[str, str]:
        return self.model.metadata


def _support_converter() -> None:
    """onnx2torch was written for an older torch. This must hold in each worker, so it is done on every call."""
    from torch.onnx import symbolic_helper

    # Its operators read this while they are exported, and write the same nodes for every opset from 13.
    vars(symbolic_helper).setdefault("_export_onnx_opset_version", OPSET)
    warnings.filterwarnings("ignore", "Using a non-tuple sequence|Truncating the start/stop/step")


def _fixed_batch(model: OnnxModel) -> int | None:
    size = next(iter(model.inputs.values()))[0]
    return size if isinstance(size, int) else None


def _outputs_of_file(path: str, model: OnnxModel, batch: Any) -> list[Tensor]:
    """ONNX Runtime's, for each example alone. Where the file's batch is fixed, copies of the example fill it."""
    import onnxruntime

    tensors = model.ordered((), batch) if isinstance(batch, dict) else tensors_in(batch)
    rows = []
    try:
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        for example in zip(*tensors, strict=True):
            filled = [np.repeat(tensor[None].numpy(), _fixed_batch(model) or 1, 0) for tensor in example]
            outputs = session.run(model.outputs, dict(zip(model.inputs, filled, strict=True)))
            rows.append([torch.from_numpy(np.atleast_1d(output)[:1]) for output in outputs])
    except Exception as error:  # The runtime has many kinds of its own.
        raise InputError(f"model.source: ONNX Runtime cannot run {path} on the data: {first_line(error)}") from None
    return [torch.cat(output) for output in zip(*rows, strict=True)]
