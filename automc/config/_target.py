import shlex
from typing import Annotated, Literal, Self

from pydantic import Field, StrictBool, model_validator

from automc.config._fields import Count, Section, SubkeyError, Text, Whole, expecting
from automc.core import OPSET

Shape = Annotated[tuple[Count, ...], Field(min_length=1)]


class TargetConfig(Section):
    """How the exported file is run and timed."""

    runtime: Text = "onnxruntime"
    """Or `openvino`, `litert`, `llamacpp`, `cuda`, `tensorrt`, or an ONNX Runtime execution provider's name."""
    options: dict[Text, Annotated[bool | int | float | str, expecting("a number, a text, true or false")]] = {}  # noqa: RUF012
    """Passed to the execution provider, as in `{device_id: 1, trt_engine_cache_enable: true}`."""
    threads: Count = 1
    """The threads that a file is timed with."""
    batch_size: Count = 1
    """The batch that a file is timed on."""
    shapes: Annotated[dict[Text, Shape] | Shape, expecting("shapes by input, such as {input_ids: [1, 128]}")] | None = (
        None
    )
    """The shapes that are timed, batch first: by input, as in `{input_ids: [1, 128]}`, or one for all."""
    opset: Annotated[Whole, Field(ge=13, le=20)] = OPSET
    """The file's ONNX operator set, from 13 to 20."""
    weight_bits: Annotated[Literal["auto", 7, 8], expecting("auto, 7 or 8")] = "auto"
    """The range of int8 weights. 8 is more exact, but wrong on x86 without VNNI; `auto` is 7 wherever that may be."""
    width_folding: Annotated[Literal["auto"] | StrictBool, expecting("auto, true or false")] = "auto"
    """Speeds up narrow int8 convolutions on ONNX Runtime with AVX-512 VNNI. `auto`: if timed here, on such a CPU."""
    resource: Text | None = None
    """All timing is done on a node that has this Ray resource."""
    command: Text | None = None
    """A program that supplies the latency: it is given a file's path, and prints milliseconds."""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        shapes = self.shapes.values() if isinstance(self.shapes, dict) else filter(None, [self.shapes])
        batches = {shape[0] for shape in shapes} | ({self.batch_size} if self.batch_size != 1 else set())
        if len(batches) > 1:
            raise SubkeyError("shapes", f"each must begin with the one batch size, but there are {sorted(batches)}")
        object.__setattr__(self, "batch_size", max(batches, default=1))
        try:
            if self.command and not shlex.split(self.command):
                raise ValueError("it is blank")
        except ValueError as error:
            raise SubkeyError("command", f"cannot be split into words: {error}") from None
        return self
