"""Hugging Face's models, built small here so that nothing is downloaded."""

import json
import random
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer

import automc
from automc.config import load_config
from automc.core import SPACE_VERSION, UserObjects
from automc.engine.prepare._inputs import load_inputs
from automc.engine.prepare._space import find_space
from automc.engine.trial._fine_tune import _share_of_the_rate
from automc.graph import analyse
from tests import texts
from tests.engine.runs import call, summary_of
from tests.graph.test_structure import assert_pruning_equals_masking

FILLERS = ["a", "film", "plot", "was", "very", "and"]
VOCABULARY = {
    word: at for at, word in enumerate(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", *FILLERS])
}
CONFIG = """
model: {source: "hf:tiny"}
data: {train: train.tsv, validation: dev.tsv, text: [first, second], max_length: 24}
search: {time: 1h}
"""


def build(kind, attention="eager"):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": len(VOCABULARY)}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 64
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1)
    torch.manual_seed(0)
    return transformers.AutoModelForSequenceClassification.from_config(config, attn_implementation=attention).eval()


def pairs(count, seed):
    draw = random.Random(seed)
    labels = [draw.randrange(2) for _ in range(count)]
    first = [" ".join(draw.choices(FILLERS, k=draw.randint(1, 30))) for _ in labels]
    second = [" ".join([("bad", "good")[label], *draw.choices(FILLERS, k=draw.randint(0, 4))]) for label in labels]
    return first, second, labels


@pytest.fixture
def reviews(project, request):
    model, tokenizer = build(getattr(request, "param", "bert")), transformers.BertTokenizer(vocab=VOCABULARY)
    optimizer = torch.optim.Adam(model.parameters(), 0.003)
    for step in range(80):
        first, second, labels = pairs(16, 100 + step)
        inputs = tokenizer(first, second, padding=True, truncation=True, max_length=24, return_tensors="pt")
        optimizer.zero_grad()
        model(**inputs, labels=torch.tensor(labels)).loss.backward()
        optimizer.step()
    model.save_pretrained(project / "tiny")
    tokenizer.save_pretrained(project / "tiny")
    for seed, name in enumerate(("train", "dev")):
        rows = [("first", "second", "label"), *zip(*pairs(300, seed), strict=True)]
        (project / f"{name}.tsv").write_text("".join("\t".join(map(str, row)) + "\n" for row in rows))
    (project / "text.yaml").write_text(CONFIG)
    return project


class Positional(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(input_ids=tokens, attention_mask=(tokens > 0).long()).logits


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("kind", ["bert", "distilbert"])
def test_heads_and_feed_forward_widths_are_groups_and_both_halves_of_a_layer_can_go(kind, attention):
    model, tokens = Positional(build(kind, attention)).eval(), torch.randint(1, len(VOCABULARY), (5, 9))
    tokens[1:, -3:] = 0
    structure, *_ = assert_pruning_equals_masking(model, tokens, 0)
    groups = [(group.width, group.unit) for group in structure.groups.values()]
    heads, feed_forward, model_width = (4, 8), (64, 1), (32, 1)
    assert [groups.count(each) for each in (heads, feed_forward)] == [2, 2] and model_width in groups
    assert sorted(len(block.layers) for block in analyse(model, tokens[:2]).blocks.values()) == [2, 2, 4, 4]


def test_a_pruned_int8_transformer_is_deployed_from_its_folder_alone(reviews):
    call("apply", "text.yaml", "--prune", "0.5", "--bits", "8", "train.epochs=2", "output=run")
    summary, best = summary_of(reviews / "run"), reviews / "run/best"
    assert summary["best"]["macs"] < 0.6 * summary["baseline"]["macs"]
    assert "DynamicQuantizeLinear" in {node.op_type for node in onnx.load(best / "model.onnx").graph.node}

    tokenizer, session = (
        Tokenizer.from_file(str(best / "tokenizer.json")),
        onnxruntime.InferenceSession(best / "model.onnx"),
    )
    rebuilt, right = automc.load(best, trust_code=True), []
    for first, second, label in zip(*pairs(300, 1), strict=True):
        found = tokenizer.encode(first, second)
        feed = {"input_ids": [found.ids], "attention_mask": [found.attention_mask], "token_type_ids": [found.type_ids]}
        (logits,) = session.run(None, feed)
        wanted = rebuilt(**{name: torch.tensor(values) for name, values in feed.items()}).logits
        np.testing.assert_allclose(logits, wanted.detach(), atol=0.3)
        right.append(logits.argmax() == label)
    assert summary["best"]["score"] == pytest.approx(100 * np.mean(right), abs=0.5)
    assert summary["best"]["score"] > 95
    served = onnxruntime.InferenceSession(best / "hf/onnx/model.onnx")
    np.testing.assert_array_equal(served.run(["logits"], feed), session.run(["output"], feed))
    automc.export(rebuilt, reviews / "again.onnx")
    assert (reviews / "again.onnx").read_bytes() == (best / "model.onnx").read_bytes()


@pytest.mark.parametrize("reviews", ["distilbert"], indirect=True)
def test_few_bits_and_removed_blocks_work_over_sequences(reviews):
    blocks = [f"distilbert.transformer.layer.{name}" for name in ("0.attention", "1.attention", "1.ffn")]
    policy = {"format": 1, "removed_blocks": blocks}
    (reviews / "policy.json").write_text(json.dumps(policy))
    call("apply", "text.yaml", "--policy", "policy.json", "--bits", "8", "train.epochs=0", "output=cut")
    call("apply", "text.yaml", "--bits", "4", "space.activation_bits=[6]", "train.epochs=0", "output=few")
    cut, few = summary_of(reviews / "cut"), summary_of(reviews / "few")
    assert cut["best"]["macs"] < 0.3 * cut["baseline"]["macs"]
    assert not [name for name in cut["left_float"] if "layer." in name]
    assert few["best"]["score"] > 95


@pytest.mark.parametrize(
    ("case", "version", "removable"),
    [("embedding", SPACE_VERSION, 0), ("embedding", 2, 2), ("reranking", SPACE_VERSION, 2)],
)
def test_only_a_sentence_encoder_keeps_its_attention_unless_an_earlier_release_began(project, case, version, removable):
    config = load_config({"model": {"source": "hf:tiny"}, "data": {"train": texts.CASES[case](project)[0]}})
    inputs = load_inputs(config, UserObjects())
    structure = analyse(inputs.original.model, inputs.original.inputs(2))
    widths = find_space(inputs, structure, {}, ["macs"], version).widths
    heads = [choice for choice in widths if "attention.self" in choice.name]
    assert [len(choice.narrower) for choice in heads] == [2, 2]
    assert sum(choice.block is not None for choice in heads) == removable
    assert sum(choice.block is not None for choice in widths) == removable + 2


def test_a_sentence_encoders_folder_has_the_originals_files_and_an_unpooled_model(project):
    file, _ = texts.embedding(project)
    (project / "text.yaml").write_text(f"model: {{source: 'hf:tiny'}}\ndata: {{train: {file}}}\ngoal: {{max_drop: 50}}")
    call("apply", "text.yaml", "--bits", "8", "train.epochs=0", "output=run")
    served = project / "run/best/hf"
    originals = {path.relative_to("tiny") for path in Path("tiny").rglob("*.*")} - {Path("model.safetensors")}
    assert {path.relative_to(served) for path in served.rglob("*.*")} == originals | {Path("onnx/model.onnx")}
    assert json.loads((served / "config.json").read_text()) == json.loads(Path("tiny/config.json").read_text())
    for path in originals - {Path("config.json")}:
        assert (served / path).read_bytes() == ("tiny" / path).read_bytes()

    inputs = transformers.AutoTokenizer.from_pretrained(served)(
        texts.sentences(3, 9), padding=True, return_tensors="pt"
    )
    session = onnxruntime.InferenceSession(served / "onnx/model.onnx")
    (found,) = session.run(["last_hidden_state"], {name: tensor.numpy() for name, tensor in inputs.items()})
    assert session.get_outputs()[0].shape[:2] == ["batch", "sequence"]
    for model in (transformers.AutoModel.from_pretrained("tiny"), automc.load(served.parent, trust_code=True)):
        np.testing.assert_allclose(found, model(**inputs).last_hidden_state.detach(), atol=0.2)


def test_the_learning_rate_grows_with_the_cut_and_only_a_narrow_encoders_beyond_the_usual():
    cuts = np.linspace(-0.1, 1, 111)
    narrow, wide = ([_share_of_the_rate(cut, is_wide) for cut in cuts] for is_wide in (False, True))
    assert narrow == sorted(narrow) and wide == sorted(wide) and max(np.diff(np.log(narrow))) < 0.1
    assert (narrow[0], _share_of_the_rate(0.5, False), narrow[-1], wide[-1]) == (0.25, 1, 4, 1)


def test_bad_text_is_named(reviews):
    assert "no column 'third'" in call("search", "text.yaml", "data.text=third", expect=2).output
    assert "`hf:` model.source" in call("search", "text.yaml", "model.source=toy.py:Net", expect=2).output
    (reviews / "dev.tsv").write_text("first\tsecond\tlabel\na\tgood\t1\nplot\t\t0\n")
    assert "line 3: the text 'second' is empty" in call("search", "text.yaml", expect=2).output


def test_an_image_model_brings_its_own_preprocessing(project):
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875)
    processor.save_pretrained(project / "tiny")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    transformers.ResNetForImageClassification(config).save_pretrained(project / "tiny")
    picture = Image.fromarray(np.random.default_rng(0).integers(256, size=(5, 7, 3), dtype=np.uint8)).resize(
        (210, 150), 3
    )
    given = {"train": [(picture, 0)], "validation": [(picture, 0)]}
    found = load_inputs(load_config({"model": {"source": "hf:tiny"}}), UserObjects(data=given)).original.inputs(1)
    assert (found - processor(picture, return_tensors="pt")["pixel_values"]).abs().mean() < 0.05
