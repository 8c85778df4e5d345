"""Files and options for CUDA, TensorRT and XNNPACK, checked against their rules and run on the CPU."""

from types import SimpleNamespace

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from torch import nn

from automc.config import TargetConfig
from automc.core import ExportSpec, InputError, Int8Format, LayerPolicy, ModelFile, Policy, from_json, to_json
from automc.policies import Exporter
from automc.runtimes import OnnxGraph, export_float, quantizable_layers, runtime_of
from automc.runtimes.backends._providers import SHORT_NAMES
from automc.runtimes.backends._runtime import processor_name
from tests import nets
from tests.nets import built, images
from tests.runtimes.files import distance

XNNPACK = "XnnpackExecutionProvider"
KINDS = [nets.ResNet, nets.PaddedShortcut, nets.Gated, nets.Tokens]


def file_for(runtime, model, bits, batch=images):
    """The layers take `bits` in turn."""
    names = quantizable_layers(export_float(model, batch(2)))
    formats = {name: bits[at % len(bits)] for at, name in enumerate(names)}
    policy = Policy(layers={name: LayerPolicy(0, each, 8 if each == 8 else 32) for name, each in formats.items()})
    exporter = Exporter(model, policy, batch(2), ExportSpec(int8=runtime_of(TargetConfig(runtime=runtime)).int8_format))
    file = exporter.file(exporter.calibrate(batch(256)))
    onnx.checker.check_model(file, full_check=True)
    return file


def graph_of(file):
    return OnnxGraph.of(onnx.load_from_string(file))


def error(file, model, inputs):
    """Without the CPU's int8 kernels, in which weights of eight bits may saturate."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {session.get_inputs()[0].name: inputs.numpy()})
    assert found.dtype == np.float32
    return distance(torch.from_numpy(found), model(inputs))


@pytest.mark.parametrize("kind", KINDS)
def test_a_gpu_gets_symmetric_int8_in_pairs_with_float_biases(kind):
    model = built(kind)
    file = file_for("tensorrt", model, [8])
    graph = graph_of(file)
    readers, writers = graph.readers(), graph.writers()
    assert not any(node.domain or "Integer" in node.op_type or "Dynamic" in node.op_type for node in graph.nodes)
    for node in graph.nodes:
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            scale, zero = (graph.constants[name] for name in node.input[1:])
            assert (zero.dtype, zero.any(), (scale > 0).all()) == (np.int8, False, True)
            assert scale.ndim == 0 or np.abs(graph.constants[node.input[0]]).max() == 127
        if node.op_type == "QuantizeLinear":
            assert {reader.op_type for reader in readers[node.output[0]]} == {"DequantizeLinear"}
        if node.op_type in ("Conv", "Gemm"):
            assert {writers[name].op_type for name in node.input[:2]} == {"DequantizeLinear"}
            assert all(graph.constants[name].dtype == np.float32 for name in node.input[2:])
    assert error(file, model, images(19, 9)) < 0.06


def test_a_gpu_looks_up_no_int8_rows():
    model = nn.Sequential(nn.Embedding(9000, 64), nn.Linear(64, 8)).eval()

    def tokens(count):
        return torch.randint(9000, (count, 6), generator=torch.Generator().manual_seed(count))

    file = file_for("cuda", model, [8], tokens)
    graph = graph_of(file)
    assert not any(node.op_type == "Gather" and node.input[0] in graph.constants for node in graph.nodes)
    assert len(file) < 1.1 * 9000 * 64
    assert error(file, model, tokens(9)) < 0.03


@pytest.mark.parametrize("kind", KINDS[:3])
def test_xnnpack_gets_convolutions_that_read_and_write_int8(kind):
    model = built(kind)
    file = file_for(XNNPACK, model, [8])
    graph = graph_of(file)
    readers, writers = graph.readers(), graph.writers()
    for node in (node for node in graph.nodes if node.op_type == "Conv"):
        (result,), (source, weight, *bias) = readers[node.output[0]], (writers[name] for name in node.input)
        assert [graph.constants[each.input[2]].dtype for each in (source, weight, result)] == [np.int8] * 3
        assert not graph.constants[weight.input[2]].any()
        assert all(graph.constants[each.input[0]].dtype == np.int32 for each in bias)
    assert error(file, model, images(19, 9)) < 0.06


def test_a_manifest_states_the_activations_only_where_they_are_not_the_usual():
    symmetric = Int8Format(activations="symmetric")
    assert from_json(Int8Format, to_json(symmetric), "") == symmetric
    assert b"activations" not in to_json(Int8Format())


@pytest.mark.parametrize("kind", KINDS)
def test_float16_layers_have_float16_weights_alone_or_among_others(kind):
    model = built(kind)
    file = file_for("cuda", model, [16])
    assert not [each for each in graph_of(file).constants.values() if each.dtype == np.float32 and each.size > 256]
    assert error(file, model, images(19, 9)) < 0.005
    assert error(file_for("cuda", model, [16, 8, 32]), model, images(19, 9)) < 0.06


def test_float16_is_kept_between_layers_and_left_where_it_would_overflow():
    class Wide(nn.Sequential):
        def forward(self, x):
            return (super().forward(x) * 1e6).square()

    model = Wide(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)).eval()
    file = file_for("cuda", model, [16])
    assert [node.op_type for node in graph_of(file).nodes].count("Cast") == 2
    assert error(file, model, images(5)) < 0.005


@pytest.mark.skipif(
    not (torch.cuda.is_available() and SHORT_NAMES["cuda"] in onnxruntime.get_available_providers()),
    reason="needs a GPU and onnxruntime-gpu",
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("bits", "tolerance"), [([32], 0.005), ([16], 0.005), ([8], 0.06), ([16, 8, 32], 0.06)])
def test_the_cuda_provider_runs_every_precision(kind, bits, tolerance):
    model, runtime, inputs = built(kind), runtime_of(TargetConfig(runtime="cuda")), images(19, 9)
    file = ModelFile(file_for("cuda", model, bits))
    assert distance(runtime.open(file).predict(inputs)[0], model(inputs)) < tolerance
    assert runtime.cpu_fallback(file) < 0.25


@pytest.fixture
def opened(monkeypatch):
    """Stands in for a GPU build whose provider takes three nodes in four. Holds each session's options by provider."""
    calls = []

    class OnTheCpu(onnxruntime.InferenceSession):
        def __init__(self, file, options, providers, provider_options=None, **settings):
            self.asked = providers
            super().__init__(file, options, providers=["CPUExecutionProvider"], **settings)
            if provider_options:
                calls.append(dict(zip(providers, provider_options, strict=True)))

        def get_providers(self):
            return self.asked

        def get_provider_graph_assignment_info(self):
            taken = SimpleNamespace(ep_name=self.asked[0], get_nodes=lambda: range(3))
            return [taken, SimpleNamespace(ep_name="CPUExecutionProvider", get_nodes=lambda: range(1))]

    monkeypatch.setattr(onnxruntime, "InferenceSession", OnTheCpu)
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: list(SHORT_NAMES.values()))
    return calls


def test_options_reach_the_provider_and_what_fell_back_is_counted(opened):
    file = ModelFile(file_for("cuda", built(nets.Gated), [32]))
    assert runtime_of(TargetConfig(runtime="cuda", options={"use_tf32": 0})).cpu_fallback(file) == 0.25
    assert opened == [{"CUDAExecutionProvider": {"use_tf32": 0}}]
    assert runtime_of(TargetConfig()).cpu_fallback(file) is None
    with pytest.raises(InputError, match=r"target\.options"):
        runtime_of(TargetConfig(options={"use_tf32": 0}))


def test_tensorrt_is_told_the_precisions_and_caches_an_engine_for_each_file(opened):
    runtime = runtime_of(TargetConfig(runtime="tensorrt", options={"device_id": 1, "trt_engine_cache_enable": True}))
    one, other = (nn.Sequential(nn.Conv2d(3, 4, 1)).eval() for _ in range(2))
    for model, bits in ((one, 32), (one, 32), (other, 32), (one, 16), (one, 8)):
        runtime.open(ModelFile(file_for("tensorrt", model, [bits])))
    assert all(call["CUDAExecutionProvider"] == {"device_id": 1} for call in opened)
    options = [call["TensorrtExecutionProvider"] for call in opened]
    prefixes = [each.pop("trt_engine_cache_prefix") for each in options]
    assert [prefixes.index(each) for each in prefixes] == [0, 0, 2, 3, 4]
    flags = [{}] * 3 + [{"trt_fp16_enable": True}, {"trt_int8_enable": True}]
    assert options == [runtime.target.options | each for each in flags]


def test_arm_processors_are_told_apart_by_their_parts():
    core = "processor\t: 0\nFeatures\t: fp asimd asimddp\nCPU implementer\t: 0x41\nCPU part\t: {}\n\n".format
    assert len({processor_name(core("0xd0b")), processor_name(core("0xd0c"))}) == 2
    assert "part 0xd05 and 0xd0b" in processor_name(core("0xd0b") * 2 + core("0xd05"))
    assert processor_name("model name\t: AMD EPYC\nflags\t: sse avx2\n") == "AMD EPYC (avx2)"
