"""The `.tflite` format: numbered tensors, and operators between them."""

from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from numpy.typing import DTypeLike, NDArray

_ALIGNMENT = 16
_FORMAT_VERSION = 3


class Flatbuffer:
    """A `.tflite` file that is being written."""

    def __init__(self) -> None:
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: dict[int, int] = {}
        self._buffers = [schema.BufferT()]  # The first stands for "no data".

    def tensor(self, shape: Sequence[int], dtype: DTypeLike, scales: Any = None, zero: int = 0, axis: int = 0) -> int:
        """Adds a tensor. It is quantized if it has `scales`: one, or one for each place along `axis`."""
        tensor = schema.TensorT(list(shape), getattr(schema.TensorType, np.dtype(dtype).name.upper()), hasRank=True)
        if scales is not None:
            scales = np.atleast_1d(scales).astype(np.float32)
            zeros = np.full(len(scales), zero, np.int64)
            tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
        self._tensors.append(tensor)
        return len(self._tensors) - 1

    def constant(self, array: NDArray[Any], scales: Any = None, axis: int = 0) -> int:
        index = self.tensor(array.shape, array.dtype, scales, axis=axis)
        self._tensors[index].buffer = len(self._buffers)
        self._buffers.append(_AlignedBuffer(np.frombuffer(array.tobytes(), np.uint8)))
        return index

    def operator(self, name: str, inputs: Sequence[int], output: int, options: Any) -> None:
        code = self._codes.setdefault(getattr(schema.BuiltinOperator, name), len(self._codes))
        kind = getattr(schema.BuiltinOptions, type(options).__name__.removesuffix("T")) if options else 0
        self._operators.append(schema.OperatorT(code, list(inputs), [output], kind, options))

    def finish(self, inputs: Mapping[str, int], outputs: Mapping[str, int]) -> bytes:
        for name, index in (*outputs.items(), *inputs.items()):
            self._tensors[index].name = name
        ends = [[schema.TensorMapT(name, index) for name, index in end.items()] for end in (inputs, outputs)]
        # The older field for an operator's code is one byte wide.
        widest = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        model = schema.ModelT(
            version=_FORMAT_VERSION,
            operatorCodes=[schema.OperatorCodeT(min(code, widest), builtinCode=code) for code in self._codes],
            subgraphs=[schema.SubGraphT(self._tensors, [*inputs.values()], [*outputs.values()], self._operators)],
            buffers=self._buffers,
            signatureDefs=[schema.SignatureDefT(*ends, "serving_default")],
        )
        builder = flatbuffers.Builder()
        builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
        return bytes(builder.Output())


class _AlignedBuffer(schema.BufferT):
    """A buffer with the alignment that the schema asks for, which its Python writer does not give."""

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)
