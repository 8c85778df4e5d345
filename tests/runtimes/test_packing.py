"""The encodings of a packed file, as ONNX Runtime decodes them."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper

from automc.runtimes import serialise
from automc.runtimes._onnx_graph import Builder, OnnxGraph
from automc.runtimes.quantize._packing import Packer, shared_range


def packed_file(pack):
    """A file whose outputs are the vectors that `pack` stores, and what each should be."""
    graph = OnnxGraph([], {}, [], [], 18)
    builder = Builder(graph, "packed")
    packer = Packer(builder, is_small=True)
    stored = pack(packer)
    packer.finish()
    for at, (name, values) in enumerate(stored):
        builder.write("Identity", [name], [f"out{at}"])
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        graph.outputs.append(helper.make_tensor_value_info(f"out{at}", kind, values.shape))
    graph.set_nodes(builder.nodes)
    return serialise(graph), [values for _, values in stored]


@pytest.mark.parametrize("seed", range(12))
def test_any_vectors_come_back_as_they_were_stored(seed):
    random = np.random.default_rng(seed)

    def pack(packer):
        stored = []
        for count in random.integers(1, 10 ** (1 + seed % 3), 8):
            bits, levels = int(random.integers(1, 5)), np.arange(-15, 16, 2, dtype=np.int8)
            codes = random.integers(2**bits, size=count, dtype=np.int32)
            counts = random.integers(-1, 2, count, np.int32) * np.int32(10 ** random.integers(6))
            scales = (2 ** random.normal(random.uniform(-14, 2), random.uniform(0, 2), count)).astype(np.float32)
            coarse = random.random() < 0.7
            name, restored = packer.scales(scales, coarse)
            np.testing.assert_allclose(restored, scales, rtol=0.011 if coarse else 0.002)
            stored += [
                (name, restored),
                (packer.codes(codes, bits), codes),
                (packer.levels(codes, bits, levels), levels[codes]),
                (packer.integers(counts), counts),
                (packer.zeros(count), np.zeros(count, np.int8)),
            ]
        return stored

    file, wanted = packed_file(pack)
    onnx.checker.check_model(onnx.load_from_string(file), full_check=True)
    for found, values in zip(onnxruntime.InferenceSession(file).run(None, {}), wanted, strict=True):
        np.testing.assert_allclose(found, values, rtol=1e-5, strict=True)


def test_a_coarse_scale_takes_a_byte_and_a_few_scales_take_no_operators():
    def bytes_for(count, coarse):
        scales = np.geomspace(0.002, 0.1, count, dtype=np.float32)
        return len(packed_file(lambda packer: [packer.scales(scales, coarse)])[0])

    assert bytes_for(2000, coarse=True) - bytes_for(1000, coarse=True) == 1000
    assert bytes_for(2000, coarse=False) - bytes_for(1000, coarse=False) == 2000
    assert bytes_for(10, coarse=True) - bytes_for(1, coarse=True) == 9 * 4


def test_shared_ranges_are_few_and_hold_what_they_replace():
    random = np.random.default_rng(0)
    highs = random.uniform(2, 8, 400)
    lows = np.where(random.random(400) < 0.5, 0, -highs * 2 ** random.uniform(-9, 1, 400))
    shared = np.array([shared_range(*bounds) for bounds in zip(lows, highs, strict=True)])
    assert (shared[:, 0] <= lows).all() and (shared[:, 1] >= highs).all()
    # A range from zero stands for a ReLU.
    assert (shared[lows == 0, 0] == 0).all()
    assert (np.ptp(shared, 1) < 1.3 * (highs - lows)).all()
    assert len(np.unique(np.ptp(shared, 1).astype(np.float32))) < 20
