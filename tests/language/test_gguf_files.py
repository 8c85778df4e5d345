"""GGUF files of tiny random models, against transformers, the `gguf` package and llama.cpp itself."""

from types import SimpleNamespace

import pytest
import torch

from automc.config import ModelConfig
from automc.core import F16, GGML_TYPES, InputError
from automc.models.language import Decoder, LanguageCheckpoint, LanguageTokenizer, sample_text, with_weights
from automc.policies.gguf import TrainableModel, measure_importance
from automc.policies.gguf._gptq import Feedback, quantize_matrix
from automc.runtimes.gguf import LlamaSession, gguf_format, unpack
from automc.tasks import LanguageModelling, ScoredText
from automc.trainers import TokenDistiller
from tests import language_models

gguf = pytest.importorskip("gguf", reason="`make test` builds the llamacpp extra")
llama_cpp = pytest.importorskip("llama_cpp", reason="`make test` builds the llamacpp extra")

QUANTIZED = [name for name in GGML_TYPES if name != F16]
TOKENS = torch.randint(512, (1, 80), generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=language_models.FAMILIES)
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    model = language_models.save(folder, request.param).requires_grad_(False)
    checkpoint, tokenizer = (
        LanguageCheckpoint.open(ModelConfig(source=f"hf:{folder}")),
        LanguageTokenizer(str(folder), {}),
    )
    return SimpleNamespace(
        family=request.param,
        model=model,
        checkpoint=checkpoint,
        tokenizer=tokenizer,
        layout=checkpoint.layout,
        decoder=Decoder(checkpoint.layout, checkpoint.tensor),
        format=gguf_format("tiny", checkpoint.config, checkpoint.layout, tokenizer),
    )


def rounded(weight, type_name, hessian=None):
    hessian = torch.eye(weight.shape[1]) if hessian is None else hessian
    return quantize_matrix(weight, type_name, Feedback.of(hessian, [GGML_TYPES[type_name].block_size]))


def tensors_in(saved, types):
    packed = {
        f"{name}.weight": rounded(saved.checkpoint.tensor(f"{name}.weight"), each)[0] for name, each in types.items()
    }
    return {
        name: packed[name] if name in packed else saved.checkpoint.tensor(name) for name in saved.format.names(types)
    }


def as_module(saved, types, tensors):
    floats = {f"{name}.weight": unpack(each, tensors[f"{name}.weight"]) for name, each in types.items()}
    return with_weights(saved.checkpoint.config, tensors | floats).requires_grad_(False)


def distance(found, wanted):
    return float((found - wanted).norm() / wanted.norm())


def kl(found, wanted):
    return float((wanted.softmax(-1) * (wanted.log_softmax(-1) - found.log_softmax(-1))).sum(-1).mean())


def test_the_decoder_computes_what_transformers_does_and_so_does_its_cache(saved):
    (states,) = saved.decoder.hidden_states([TOKENS])
    assert distance(states @ saved.decoder.head().T, saved.model(TOKENS).logits) < 1e-4
    tokens, states = sample_text(saved.decoder, [[1, 7], []], torch.tensor([9]), 2, 12, seed=0)
    assert (tokens[0, :3].tolist(), tokens[1, :1].tolist()) == ([1, 7, 9], [9])
    assert distance(states, saved.model.model(tokens).last_hidden_state) < 1e-4


def test_llama_cpps_logits_are_pytorchs_in_every_type(saved):
    for type_name in GGML_TYPES:
        types = dict.fromkeys(saved.layout.matrices, type_name)
        tensors = tensors_in(saved, types)
        (found,) = LlamaSession(saved.format.write(types, tensors.__getitem__), 1, 80).logits(TOKENS[0])
        # llama.cpp rounds each quantized layer's input to 8 bits.
        allowed = 0.005 if type_name == F16 else 0.06
        assert distance(found, as_module(saved, types, tensors)(TOKENS).logits[0]) < allowed, type_name


def test_a_file_without_a_block_runs_reads_back_and_has_the_tokenizer(saved):
    kept = [name for name in saved.layout.matrices if ".0." not in name]
    types = {name: [*GGML_TYPES][at % 8 + 5] for at, name in enumerate(kept)}
    tensors = tensors_in(saved, types)
    file = saved.format.write(types, tensors.__getitem__)
    read = list(saved.format.read(file, frozenset([0])))
    assert {name.removesuffix(".weight"): kind for name, kind, _ in read if kind} == types
    assert all(torch.equal(fetch(), tensors[name]) for name, _, fetch in read)
    (found,) = LlamaSession(file, 1, 80).logits(TOKENS[0])
    assert distance(found, as_module(saved, types, tensors)(TOKENS).logits[0]) < 0.05

    stock, tokenizer = (
        llama_cpp.Llama(str(file.source), n_ctx=64, verbose=False),
        language_models.tokenizer_of(saved.family),
    )
    assert stock.metadata["tokenizer.chat_template"] == language_models.TEMPLATE
    for seed in range(5):
        text = "Unseen: Ελληνικά 🙂\t98765 " + language_models.text(200, seed)
        assert stock.tokenize(text.encode()) == tokenizer(text).input_ids


@pytest.mark.parametrize("type_name", QUANTIZED)
def test_gptq_reports_its_true_error_and_beats_rounding_alone(type_name):
    torch.manual_seed(0)
    weight, inputs = torch.randn(24, 512) / 30, torch.randn(2000, 512) + torch.randn(2000, 16) @ torch.randn(16, 512)
    weight[0], weight[1, :64], weight[2] = 0, 0.01, weight[2].abs()
    hessian = inputs.T @ inputs / len(inputs)

    def errors(values):
        return ((values - weight) @ hessian * (values - weight)).sum(1)

    packed, reported = rounded(weight, type_name, hessian)
    found, plain = errors(unpack(type_name, packed)), unpack(type_name, rounded(weight, type_name)[0])
    torch.testing.assert_close(reported, found, rtol=0.02, atol=1e-9)
    assert found[3:].sum() < 0.5 * errors(plain)[3:].sum()
    assert distance(plain, weight) < 2 * 0.5 ** GGML_TYPES[type_name].bits + 0.005
    assert gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[type_name]][1] == GGML_TYPES[type_name].block_bytes


@pytest.mark.parametrize("saved", ["smollm", "qwen2"], indirect=True)
def test_the_fisher_pass_predicts_the_divergence_of_noise_in_a_matrix(saved):
    torch.manual_seed(0)
    tokens = torch.randint(512, (16, 64))
    found, original = measure_importance(saved.decoder, list(tokens.split(4))), saved.model(tokens).logits
    for name in ("model.layers.0.mlp.down_proj", "model.layers.1.self_attn.q_proj", saved.layout.head):
        weight = saved.model.get_submodule(name).weight
        energies = found.table_hessians[name].diagonal() if name in found.table_hessians else found.input_energies[name]
        noisy = {f"{name}.weight": weight + 0.003 * torch.randn_like(weight)}
        measured = kl(torch.func.functional_call(saved.model, noisy, tokens).logits, original)
        assert 0.003**2 * found.row_weights[name].sum() * energies.sum() / 2 == pytest.approx(measured, rel=0.3), name


@pytest.mark.parametrize("saved", ["llama3", "qwen3"], indirect=True)
@pytest.mark.parametrize("recompute", [False, True])
def test_what_distilling_learns_is_in_the_packed_blocks(saved, recompute):
    types = {name: [*GGML_TYPES][at % len(GGML_TYPES)] for at, name in enumerate(saved.layout.matrices)}
    tensors, original = tensors_in(saved, types), saved.model(TOKENS).logits
    model = TrainableModel(saved.layout, tensors, types, torch.float32, recompute)
    assert all(torch.equal(tensor, tensors[name]) for name, tensor in model.tensors().items())
    distiller, (states,) = TokenDistiller(model, saved.decoder.head(), 2e-3), saved.decoder.hidden_states([TOKENS])
    losses = []
    for step in range(30):
        losses.append(distiller.backward(TOKENS, states))
        distiller.step((step + 0.5) / 30)
    assert losses[0] == pytest.approx(kl(as_module(saved, types, tensors)(TOKENS).logits, original), rel=1e-3)
    after = kl(as_module(saved, types, model.tensors())(TOKENS).logits, original)
    assert after == pytest.approx(distiller.backward(TOKENS, states), rel=0.02)
    assert after < 0.8 * losses[0]


def test_scores_in_parts_are_those_of_each_windows_second_half():
    torch.manual_seed(0)
    windows, states, head = torch.randint(50, (3, 20)), torch.randn(3, 9, 8), torch.randn(50, 8)
    table = torch.randn(50, 50)
    scores = LanguageModelling("kl").evaluate(
        lambda ids, first: table[ids[first:]].split(7), ScoredText(windows, states), head
    )
    logits = table[windows[:, 10:19]]
    surprise = torch.nn.functional.cross_entropy(logits.flatten(0, 1), windows[:, 11:].flatten())
    assert scores.values == pytest.approx(
        {"perplexity": float(surprise.exp()), "kl": kl(logits, states @ head.T)}, rel=1e-5
    )


@pytest.mark.parametrize("saved", ["qwen3"], indirect=True)
def test_a_long_window_is_decoded_in_parts(saved):
    types, tokens = dict.fromkeys(saved.layout.matrices, F16), TOKENS.repeat(1, 8)
    session = LlamaSession(saved.format.write(types, tensors_in(saved, types).__getitem__), 1, 640)
    assert distance(torch.cat(list(session.logits(tokens[0], 300))), saved.model(tokens).logits[0, 300:]) < 0.01


@pytest.mark.parametrize("saved", ["smollm"], indirect=True)
def test_a_tokenizer_that_llama_cpp_would_split_otherwise_is_refused(saved, monkeypatch):
    monkeypatch.setattr(saved.tokenizer, "encode", lambda text: LanguageTokenizer.encode(saved.tokenizer, text.lower()))
    with pytest.raises(InputError, match="no rule that splits text"):
        gguf_format("tiny", saved.checkpoint.config, saved.layout, saved.tokenizer)


@pytest.mark.parametrize("saved", ["qwen3"], indirect=True)
def test_even_a_short_fine_tune_begins_with_small_steps(saved):
    types = dict.fromkeys(saved.layout.matrices, "Q5_1")
    model = TrainableModel(saved.layout, tensors_in(saved, types), types, torch.float32)
    distiller = TokenDistiller(model, saved.decoder.head(), 1e-3)
    distiller.backward(TOKENS, *saved.decoder.hidden_states([TOKENS]))
    distiller.step(0.1)
    assert 0 < max(float(each.detach().abs().max()) for each in model.parameters()) < 1e-4
