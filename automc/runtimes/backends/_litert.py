"""LiteRT on the CPU, where XNNPACK runs the `.tflite` file that automc writes from the ONNX one."""

from functools import lru_cache
from importlib.metadata import version
from typing import Any

import onnx
from numpy.typing import NDArray
from torch.utils._pytree import tree_leaves

from automc.core import ModelFile
from automc.runtimes._onnx_graph import OnnxGraph
from automc.runtimes.backends._runner import Feed, Runner
from automc.runtimes.backends._runtime import Runtime, content_of

_INTERPRETER = "ai_edge_litert.interpreter"


class LiteRt(Runtime):
    """Google's runtime for phones, formerly TensorFlow Lite."""

    file_name = "model.tflite"

    def version(self) -> str:
        self.import_extra(_INTERPRETER)
        return f"LiteRT {version('ai-edge-litert')}"

    def load(self, file: ModelFile, threads: int, batch: Any) -> Runner:
        library = self.import_extra(_INTERPRETER)
        tflite = _converted(content_of(file), self.target.batch_size if batch is None else len(tree_leaves(batch)[0]))
        return _Interpreter(library.Interpreter(model_content=tflite, num_threads=threads))

    @property
    def may_saturate(self) -> bool:
        """XNNPACK sums in 32 bits on every processor."""
        return False

    def convert(self, file: ModelFile) -> ModelFile:
        self.import_extra(_INTERPRETER)
        return ModelFile(_converted(content_of(file), self.target.batch_size))


@lru_cache(maxsize=1)
def _converted(file: bytes, batch_size: int) -> bytes:
    """A trial asks three times: to time the file, to score it and to keep it."""
    from automc.runtimes.backends._tflite import convert

    return convert(OnnxGraph.of(onnx.load_from_string(file)), batch_size)


class _Interpreter(Runner):
    """An open `.tflite` file."""

    def __init__(self, interpreter: Any) -> None:
        interpreter.allocate_tensors()
        inputs = interpreter.get_input_details()
        super().__init__([each["name"] for each in inputs], int(inputs[0]["shape"][0]))
        self._interpreter, self._inputs = interpreter, [each["index"] for each in inputs]
        self._outputs = [each["index"] for each in interpreter.get_output_details()]

    def run(self, feed: Feed) -> list[NDArray[Any]]:
        for index, array in zip(self._inputs, feed.values(), strict=True):
            self._interpreter.set_tensor(index, array)
        self._interpreter.invoke()
        return [self._interpreter.get_tensor(index) for index in self._outputs]
