"""What every runtime must do."""

import pickle
from functools import cache

import pytest
import torch
from onnx import parser
from torch import nn

from automc.config import TargetConfig
from automc.core import Calibration, ExportSpec, InputError, LayerPolicy, ModelFile, Policy, Scheme
from automc.graph import analyse
from automc.policies import Exporter, Pruner
from automc.runtimes import LatencyTimer, runtime_of
from automc.runtimes.backends._registry import RUNTIMES
from tests import nets
from tests.nets import NETS, built, images
from tests.runtimes.files import distance, file_of, float_file


# llama.cpp runs no ONNX file, and is tested with the language models.
@pytest.fixture(params=[*(name for name in RUNTIMES if name != "llamacpp"), "CPUExecutionProvider"])
def target(request):
    return TargetConfig(runtime=request.param, batch_size=2)


@cache
def files_of(kind):
    """Float, int8, and every other layer in int8."""
    model = built(kind)
    layers = list(analyse(model, images(2)).layers)
    return [file_of(model, chosen) for chosen in ((), layers, layers[::2])]


@pytest.mark.parametrize("kind", NETS)
def test_float_int8_and_mixed_files_answer_as_the_model_does(target, kind):
    inputs = images(19, 9)
    wanted = built(kind)(inputs).detach()
    errors = [distance(runtime_of(target).open(file, 1).predict(inputs)[0], wanted) for file in files_of(kind)]
    assert errors[0] < 1e-5
    assert max(errors) < 0.06


@pytest.mark.parametrize("stored", [(3, 32, 0.0), (32, 32, 0.6)])
def test_packed_weights_are_restored_alike(target, stored):
    model = built(nets.InlineBranch)
    structure = analyse(model, images(2))
    policy = Policy(layers={name: LayerPolicy(layer.outputs, *stored) for name, layer in structure.layers.items()})
    coded = Pruner(model, structure, images(16), Scheme()).apply(policy, {}, will_train=False).model
    exporter = Exporter(coded, policy, images(1), ExportSpec())
    found = runtime_of(target).open(ModelFile(exporter.file(Calibration())), 1).predict(images(5))[0]
    assert distance(found, exporter.model(images(5))) < 0.005


def test_inputs_go_by_name_and_outputs_keep_their_order(target):
    class Two(nn.Sequential):
        def forward(self, late, early):
            return super().forward(late) - early, 2 * early

    model, inputs = Two(nn.Linear(5, 3)).eval(), {"late": torch.randn(7, 5), "early": torch.randn(7, 3)}
    file = float_file(model, inputs)
    found = runtime_of(target).open(file, 2).predict(dict(reversed(inputs.items())))
    torch.testing.assert_close(found, list(model(**inputs)))


def test_a_file_with_a_fixed_batch_predicts_any_number_of_examples(target):
    model = built(nets.InlineBranch)
    file = float_file(model, images(4), ExportSpec(free_batch=False))
    assert distance(runtime_of(target).open(file, 1).predict(images(9))[0], model(images(9))) < 1e-5


def test_an_unknown_operator_is_named(target):
    text = '<ir_version: 8, opset_import: ["": 18, "own": 1]> g (float[N, 4] x) => (float[N, 4] y) { y = own.Warp(x) }'
    with pytest.raises(InputError, match="Warp"):
        runtime_of(target).open(ModelFile(parser.parse_model(text).SerializeToString()), 1)


def test_a_timer_travels_and_times(target):
    runtime_of(target).check()
    timer = pickle.loads(pickle.dumps(LatencyTimer(target)))
    file = files_of(nets.ResNet)[0]
    little, much = (file, images(1)), (file, images(200))
    first, second = pickle.loads(pickle.dumps(timer.in_turn([much, little], 0.1)))
    assert 0 < second.ms < first.ms
    assert second.ms <= second.median_ms <= second.p95_ms
    assert second.speedup_range[0] <= first.ms / second.ms <= second.speedup_range[1]
    (much_ms, own_ms), (little_ms, _) = timer.beside(little, [(much, 0.02), (little, 0)])
    assert max(own_ms, little_ms) < much_ms


def test_hardware_tells_the_runtimes_apart():
    names = [*RUNTIMES, "CPUExecutionProvider"]
    assert len({LatencyTimer(TargetConfig(runtime=name)).hardware() for name in names}) == len(names)


def test_only_litert_has_a_second_file(target):
    runtime, file = runtime_of(target), files_of(nets.ResNet)[0]
    extras = runtime.extra_files(file)
    wanted = {"model.tflite": b"TFL3"} if target.runtime == "litert" else {}
    assert {name: each.read()[4:8] for name, each in extras.items()} == wanted
    assert runtime.size_bytes(file) == len(extras.get("model.tflite", file).read())
