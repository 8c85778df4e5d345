"""Tiny models, each with a trait that has broken a compression tool, pruned by half and in int8.

Scores are R² against the original's answers.
"""

import runpy

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

from automc.config import load_config
from automc.core import InputError, UserObjects
from tests.engine.runs import trials_here

# The largest share of its MACs that a case may keep once it is pruned, and the least that it may then score untrained.
PRUNED = {
    "plain": (0.3, 85),
    "weight_norm_hook": (0.3, 85),
    "std_conv": (0.3, 85),
    "same_pad": (0.3, 85),
    "same_pad_twin": (0.3, 85),
    "compiled": (0.3, 85),
    "half": (0.3, 85),
    "half_data": (0.3, 85),
    "glu": (0.35, 75),
    "pixel_shuffle": (0.3, 20),
    "deconv": (0.3, 40),
    "convnext": (0.35, 95),
    "swin": (0.75, 95),
    "gqa_rope": (0.55, 93),
    "rms_norm": (0.35, 70),
    "torch_encoder": (0.55, 92),
    "torch_encoder_masked": (0.55, 92),
    "torch_encoder_ragged": (0.55, 92),
    "lstm": (1, 99),
    "tied": (0.95, 80),
    "siamese": (0.3, 65),
    "lora": (0.35, 70),
    "masked_pool": (0.45, 50),
    "nan_padding": (0.7, 85),
    "dead_channels": (0.3, 85),
    "raw_columns": (0.35, 65),
    "box_scores": (0.35, 45),
    "adaptive_pool": (0.35, 70),
    "named_io": (0.3, 80),
    "trainerless": (0.3, 85),
    "any_size": (0.3, 90),
}
# A float tensor of more values than this is a layer's weights, and no bias, scale or mask.
LARGEST_FLOAT_TENSOR = 1024


def prepared(shared, name, *overrides):
    case = [f"model.args.name={name}", f"data.source={shared}/faults/traits.py:{name}_data"]
    return trials_here(load_config(shared / "faults/traits.yaml", [*case, *overrides]), UserObjects())


def test_every_case_is_covered(shared):
    assert runpy.run_path(f"{shared}/faults/traits.py")["CASES"].keys() == {*PRUNED, "rare_branch"}


@pytest.mark.parametrize("name", PRUNED)
def test_it_is_pruned_and_refitted_and_all_its_weights_are_int8(shared, name):
    workload, run = prepared(shared, name)
    baseline, pruned, int8 = workload.baseline.metrics, run(prune=0.5).trial.metrics, run(bits=8)
    tensors = onnx.load_from_string(int8.artifact.file.read()).graph.initializer
    largest = max(np.prod(tensor.dims) for tensor in tensors if tensor.data_type == onnx.TensorProto.FLOAT)
    assert baseline.score > 99.9
    assert pruned.macs <= PRUNED[name][0] * baseline.macs
    assert pruned.score > PRUNED[name][1]
    assert int8.trial.metrics.score > 90
    assert largest <= LARGEST_FLOAT_TENSOR


def test_a_branch_on_the_data_is_refused_with_its_line(shared):
    with pytest.raises(InputError, match=r"traits\.py:\d+"):
        prepared(shared, "rare_branch")


def test_a_ragged_encoder_runs_at_every_length(shared):
    workload, run = prepared(shared, "torch_encoder_ragged")
    original = runpy.run_path(f"{shared}/faults/traits.py")["build"]("torch_encoder_ragged")
    files = (workload.baseline.file, run(bits=8).artifact.file)
    in_float, in_int8 = (onnxruntime.InferenceSession(file.read()) for file in files)
    for length in (1, 5, 12, 31):
        ids = torch.randint(1, 50, (3, length))
        wanted = original(ids).detach().numpy()
        np.testing.assert_allclose(in_float.run(None, {"input": ids.numpy()})[0], wanted, atol=1e-4)
        np.testing.assert_allclose(in_int8.run(None, {"input": ids.numpy()})[0], wanted, atol=0.1)


@pytest.mark.parametrize("name", ["raw_columns", "same_pad"])
def test_training_never_returns_less_than_it_was_given(shared, name):
    _, run = prepared(shared, name, "train.epochs=5")
    assert run(prune=0.5, epochs=5).trial.metrics.score > run(prune=0.5).trial.metrics.score - 1
