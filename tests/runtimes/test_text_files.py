"""What is particular to a text model's file: its tables, and the lengths that it is timed on."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from automc.config import load_config
from automc.core import Calibration, ExportSpec, Metrics, Policy, Scheme, UserObjects
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._shapes import describe_timing
from automc.engine.prepare._space import with_table_bits
from automc.graph import analyse, count_macs, count_params
from automc.policies import Exporter
from automc.policies.methods import MethodContext, build_space
from automc.policies.quantization import packable_tables
from automc.runtimes import (
    FourBitTable,
    LatencyTimer,
    Session,
    export_float,
    quantize_graph,
    serialise,
)
from automc.runtimes.timing._statistics import Call, _turn
from automc.search_spaces import CompressionSpace
from automc.surrogates import CostModel
from tests.runtimes.files import distance, kernels_of


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("shape", [(50, 7), (300, 64), (8200, 65)])
def test_a_table_in_four_bits_is_half_the_size_and_runs_as_in_eight(shape, tmp_path):
    model, ids = nn.Sequential(nn.Embedding(*shape)).eval(), torch.arange(shape[0])[None]
    table = model[0].weight.detach()
    table *= torch.logspace(-3, 1, len(table))[:, None]
    table[1], table[2, 0] = 0, 1
    graph = export_float(model, ids)
    eight, four = (serialise(quantize_graph(graph, ["0"], Calibration(), four_bit_tables=each)) for each in ([], ["0"]))
    assert len(four) < 0.52 * table.numel() + 5 * len(table) + 1200
    assert kernels_of(four, tmp_path) == kernels_of(eight, tmp_path)

    (found,) = Session(four).predict(ids)[0]
    torch.testing.assert_close(found, torch.from_numpy(FourBitTable.of(table.numpy()).floats()))
    assert not found[1].any()
    # Sixteen levels can do no better than 0.097 on normally distributed numbers.
    assert np.mean([distance(found[row], table[row]) for row in range(3, 50)]) < 0.105
    if len(table) >= 100:
        assert distance(found[2], table[2]) < 0.02


class Classifier(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        self.words, self.kinds, self.head = (
            nn.Embedding(2000, 64),
            nn.Embedding(2, 64),
            nn.Linear(64, 2000 if tied else 4),
        )
        if tied:
            self.head.weight = self.words.weight

    def forward(self, ids):
        return self.head((self.words(ids) + self.kinds(ids % 2)).mean(1))


def space_for(model, ids, cost):
    config, structure, tables = load_config({}), analyse(model, ids), {"words": 2000 * 64, "kinds": 2 * 64}
    allowed = config.space.model_copy(update={"resolution": False, "channels": False})
    context = MethodContext(config, allowed, Scheme(), [cost], structure, set(), model, ids, other_weights=tables)
    return CompressionSpace(structure, build_space(context).choices, other_weights=tables)


def test_a_search_for_size_may_halve_the_large_table_and_knows_what_that_saves():
    model, ids = Classifier().eval(), torch.randint(2000, (8, 5))
    assert "table_bits" not in space_for(model, ids, "latency_ms").unpruned()
    space = space_for(model, ids, "size_bytes")
    size = len(serialise(export_float(model, ids)))
    costs = CostModel(space, Metrics(0, 1, count_macs(model, ids), count_params(model), size), None)
    sizes = []
    for bits in (8, 4):
        point = space.plain_int8() | {"table_bits": bits}
        assert space.nearest(space.policy(point)) == point
        exporter = Exporter(model, space.policy(point), ids, ExportSpec())
        sizes.append((costs(point, "size_bytes"), len(exporter.file(exporter.calibrate(ids)))))
    predicted, real = np.subtract(*sizes)
    assert predicted == 2000 * 32 == pytest.approx(real, rel=0.05)


def test_a_table_that_is_also_the_output_layer_keeps_that_layers_codes():
    assert packable_tables(Classifier(), ["words", "kinds"]) == ["words"]
    assert packable_tables(Classifier(tied=True), ["words"]) == []


def test_the_time_of_several_batches_is_their_mean():
    work = []
    # A clock that counts the examples which have been run, a millisecond each.
    assert _turn(Call(work.append, [1, 2, 9]), 3, lambda: sum(work) / 1000) == pytest.approx([4, 4, 4])


def test_a_text_model_is_timed_on_lengths_from_the_data_unless_a_shape_is_given(tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(3000))]
    config = transformers.BertConfig(
        vocab_size=len(words), hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32
    )
    transformers.BertModel(config).save_pretrained(tmp_path / "tiny")
    transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)}).save_pretrained(tmp_path / "tiny")
    random = np.random.default_rng(0)
    (tmp_path / "texts.txt").write_text("".join(" ".join(random.choice(words[5:], n)) + "\n" for n in [2, 5, 20] * 12))
    (tmp_path / "text.yaml").write_text('model: {source: "hf:tiny"}\ndata: {train: texts.txt, validation: texts.txt}')
    config = load_config(tmp_path / "text.yaml")
    inputs = load_inputs(config, UserObjects())
    original = inputs.original
    assert measure_baseline(inputs, LatencyTimer(config.target))[0].baseline.metrics.latency_ms > 0

    batches = original.timed_for_report(2).each
    assert [batch["attention_mask"].sum(1).tolist() for batch in batches] == [[4, 4], [7, 7], [22, 22]]
    assert "4, 7 and 22 tokens" in describe_timing(config, original, inputs.task)
    fixed = load_inputs(load_config(tmp_path / "text.yaml", ["target.shapes=[1, 9]"]), UserObjects()).original
    assert fixed.timed_for_report(1)["input_ids"].shape == (1, 9)


def test_the_bits_that_are_applied_decide_those_of_the_tables():
    four = with_table_bits(Policy(other_int8=("words", "kinds")), 3, Classifier())
    assert four.settings == with_table_bits(four, None, Classifier()).settings == {"table_bits": 4}
    assert with_table_bits(four, 5, Classifier()).settings == with_table_bits(Policy(), 4, Classifier()).settings == {}
