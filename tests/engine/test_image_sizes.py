"""What a searched `data.image.size`, and a file's free sizes, do to the data and the space."""

import pytest
import torch
from PIL import Image
from torch import nn

from automc.config import load_config
from automc.core import InputError, UserObjects
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._space import find_space
from automc.graph import find_layers_only


def classifier():
    """Takes only sides that 8 divides."""
    return nn.Sequential(nn.PixelUnshuffle(8), nn.Conv2d(192, 2, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())


def inputs_for(model=None, source=None, **image):
    pictures = [(Image.new("RGB", (64, 64)), label) for label in (0, 1)]
    config = load_config({"data": {"image": image}} | ({"model": {"source": source}} if source else {}))
    return load_inputs(config, UserObjects(model=model, data={"train": pictures, "validation": pictures}))


def space_of(inputs):
    return find_space(inputs, find_layers_only(inputs.original.model, inputs.original.inputs(2)), {}, ["macs"])


def test_a_size_that_the_model_cannot_take_is_left_out_of_a_range_and_refused_as_a_choice():
    size, *_ = space_of(inputs_for(classifier(), size={"low": 16, "high": 48})).choices
    assert size.options == (16, 24, 32, 40, 48)
    with pytest.raises(InputError, match="the model fails at 20"):
        space_of(inputs_for(classifier(), size={"choices": [16, 20]}))


def test_sizes_of_other_proportions_can_only_be_stretched():
    sizes = {"choices": [16, [8, 32]]}
    train = inputs_for(classifier(), size=sizes, resize="stretch").data.train
    assert (train.arrays.shape[1:3], train.sample(1)[0].shape[2:]) == ((16, 32), (16, 16))
    with pytest.raises(InputError, match="same proportions"):
        inputs_for(classifier(), size=sizes)


def test_an_onnx_file_that_takes_any_size_keeps_its_resolution(tmp_path):
    pytest.importorskip("onnx2torch")
    path, axes = tmp_path / "model.onnx", {"image": {0: "batch", 2: "height", 3: "width"}}
    model, example = nn.Sequential(nn.Conv2d(3, 2, 1), *classifier()[2:]), (torch.zeros(1, 3, 64, 64),)
    torch.onnx.export(model, example, path, dynamo=False, input_names=["image"], dynamic_axes=axes)
    assert "more than one size" in space_of(inputs_for(source=str(path))).left_out["resolution"]
