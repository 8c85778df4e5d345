"""The tasks of text encoders, each from a config that names only a checkpoint and a file."""

import json
import pickle
import random
import re
import shutil
from collections import Counter
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tokenizers
import torch
import transformers
from scipy.stats import kendalltau, spearmanr
from sklearn.metrics import ndcg_score
from sklearn.neighbors import NearestNeighbors
from torch import nn

import automc
from automc.config import DataConfig, load_config
from automc.core import InputError, UserObjects
from automc.data import Examples, take
from automc.data.text import UNTAGGED, TagTargets
from automc.data.text._tags import _word_spans
from automc.engine.prepare._inputs import load_inputs
from automc.models import Tokenizer, forward, predict
from automc.tasks._embedding import neighbours_kept
from automc.tasks.text._token_classification import _entities
from tests import texts
from tests.engine.runs import tried_here


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in texts.CASES}
    return {name: (folder, *texts.CASES[name](folder)) for name, folder in folders.items()}


def config_of(folder, file, scored=True, settings=None, **data):
    data = {"train": str(folder / file)} | data
    if scored:
        data.setdefault("validation", data["train"])
    if file.endswith(".json"):
        data["max_length"] = texts.WINDOW
    return load_config({"model": {"source": f"hf:{folder / 'tiny'}"}, "data": data} | (settings or {}))


def prepared(*arguments, **data):
    inputs = load_inputs(config_of(*arguments, **data))
    # Workers get a copy.
    return pickle.loads(pickle.dumps(inputs.task)), inputs.original.model, inputs.data


@torch.no_grad()
def score_of(*arguments, **data):
    task, model, data = prepared(*arguments, **data)
    return task.evaluate(partial(predict, model), data.validation)[0]


def noisy(model, amount):
    generator = torch.Generator().manual_seed(1)
    return lambda inputs: [
        each + 0.3 * amount * torch.randn(each.shape, generator=generator) for each in predict(model, inputs)
    ]


def entities_by_pattern(tags):
    """Of IOB tags: any tag of a type, and all the I tags of that type that follow it."""
    line = "".join(f"{tag:<6}" for tag in tags)
    return {(each.span(), each[1]) for each in re.finditer(r"[BI]-(\w+) (?:I-\1 )*", line)}


def token_f1(found, right):
    found, right = ([word for word in text.split() if word != "the"] for text in (found, right))
    shared = sum(min(found.count(word), right.count(word)) for word in set(found))
    if not shared:
        return float(found == right)
    precision, recall = shared / len(found), shared / len(right)
    return 2 * precision * recall / (precision + recall)


def test_spearman_is_scipys(cases):
    folder, file, (cosines, scores) = cases["embedding"]
    assert score_of(folder, file) == pytest.approx(100 * spearmanr(cosines, scores).statistic, abs=0.02)


def test_neighbours_are_scikit_learns():
    original = torch.randn(400, 8, generator=torch.Generator().manual_seed(0))
    vectors = [nn.functional.normalize(each) for each in (original + 0.3 * original.flip(0), original)]
    ours, theirs = (NearestNeighbors(n_neighbors=10, metric="cosine").fit(each).kneighbors()[1] for each in vectors)
    wanted = np.mean([len(set(first) & set(second)) for first, second in zip(ours, theirs, strict=True)]) / 10
    assert 0.2 < neighbours_kept(*vectors).mean() == pytest.approx(wanted) != 1


def test_ndcg_is_scikit_learns_and_agreement_is_kendalls(cases):
    folder, file, by_query = cases["reranking"]
    wanted = np.mean([ndcg_score([relevance], [scores], k=10) for scores, relevance in by_query])
    assert score_of(folder, file) == pytest.approx(100 * wanted)

    task, _, data = prepared(folder, file, label="none")
    targets = data.validation.targets
    scores = targets[:, 1] + targets[:, 1].std() * torch.randn(len(targets), generator=torch.Generator().manual_seed(0))
    taus = [kendalltau(scores[targets[:, 0] == at], targets[targets[:, 0] == at, 1]).statistic for at in range(15)]
    assert task.score([scores], targets) == pytest.approx(50 + 50 * np.mean(taus))
    task.metric, targets[:, 1] = "ndcg", targets[:, 1].argsort().argsort() % 3
    tied = [ndcg_score([targets[targets[:, 0] == at, 1]], [np.zeros(14)], k=10) for at in range(15)]
    assert task.score([torch.zeros(len(targets))], targets) == pytest.approx(100 * np.mean(tied))


def test_entity_f1_is_that_of_each_words_first_piece_in_conll_and_in_json_lines(cases):
    folder, file, found = cases["token_classification"]
    counts = Counter()
    for _, predicted, true in found:
        ours, theirs = entities_by_pattern(predicted), entities_by_pattern(true)
        counts.update(both=len(ours & theirs), all=len(ours) + len(theirs))
    for name, encode in (("names", str), ("numbers", texts.TAGS.index)):
        records = ({"tokens": words, "ner_tags": list(map(encode, true))} for words, _, true in found)
        (folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    for each in (file, "names.jsonl", "numbers.jsonl"):
        assert 50 < score_of(folder, each) == pytest.approx(200 * counts["both"] / counts["all"])


def test_conll_is_recognised_past_bare_document_marks_and_comments(cases):
    folder, file, _ = cases["token_classification"]
    body = (folder / file).read_text().partition("\n")[2]
    for name in ("marked.txt", "eng.testa"):
        (folder / name).write_text(f"-DOCSTART-\n\n# id 1{body}")
        np.testing.assert_array_equal(*(prepared(folder, each)[2].validation.labels for each in (name, file)))


def test_the_numbers_before_conlls_words_are_not_taken_for_them(tmp_path):
    for lines, words in (("1 w1 O|2 w2 O||1 w3 O", ["w1 w2", "w3"]), ("1 CD O|w2 NN O||1 CD O", ["1 w2", "1"])):
        (tmp_path / "a.conll").write_text(lines.replace("|", "\n"))
        table = TagTargets(("O",)).read_table(tmp_path / "a.conll", "data.train", DataConfig())
        assert list(table.chunks(["tokens"])) == [[words]]


def tokenizer_of(folder, backend, model):
    backend.save(str(folder / "tokenizer.json"))
    return Tokenizer("data.tokenizer", str(folder / "tokenizer.json"), {}, model, None)


@pytest.mark.parametrize("kind", ["Metaspace", "ByteLevel"])
def test_a_words_tag_goes_to_its_first_piece_even_if_that_is_only_a_space(tmp_path, kind):
    space, words = "▁" if kind == "Metaspace" else "Ġ", ["b", "a", "b", "ab", "ba"]
    vocabulary = {piece: at for at, piece in enumerate(["<pad>", space, "a", "b", f"{space}a"])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [(space, "a")]))
    backend.pre_tokenizer = getattr(tokenizers.pre_tokenizers, kind)()
    backend.post_processor = tokenizers.processors.ByteLevel(trim_offsets=kind == "ByteLevel")
    examples = Examples(1, {"tags": ["0 1 2 3 4"]}, str, texts=([" ".join(words)],))
    _, (found,) = TagTargets(tuple(texts.TAGS)).encode_split(examples, tokenizer_of(tmp_path, backend, Bag()))
    word_ids = backend.encode(words, is_pretokenized=True).word_ids
    assert found.tolist() == [word if word_ids.index(word) == at else UNTAGGED for at, word in enumerate(word_ids)]


@pytest.mark.parametrize(
    "words", [["Ada", "'", "s", " ", "cafe\u0301", "."], ["我", "在", "IBM", "工", "作", "。"], ["भारत", " ", "में"]]
)
def test_plain_text_is_cut_into_words_in_any_script(words):
    text = "".join(words)
    assert [text[start:end] for start, end in _word_spans(text, tagged=False)] == [w for w in words if w != " "]


def test_numbered_tags_take_the_names_that_their_parquet_file_gives_them(cases):
    folder, file, found = cases["token_classification"]
    names = texts.TAGS[::-1]
    rows = [{"tokens": words, "ner_tags": list(map(names.index, true))} for words, _, true in found]
    features = {
        "tokens": {"feature": {"dtype": "string", "_type": "Value"}, "_type": "Sequence"},
        "ner_tags": {"feature": {"names": names, "_type": "ClassLabel"}, "_type": "Sequence"},
    }
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.Table.from_pylist(rows, metadata=metadata), folder / "hub.parquet")
    np.testing.assert_array_equal(*(prepared(folder, each)[2].validation.labels for each in ("hub.parquet", file)))
    with pytest.raises(InputError, match="is not one of the model's"):
        prepared(folder, "hub.parquet", classes=[tag.replace("LOC", "ORG") for tag in texts.TAGS])


@torch.no_grad()
def test_a_taggers_divergence_is_for_each_word_of_an_entity(cases):
    folder, file, found = cases["token_classification"]
    task, model, data = prepared(folder, file)
    (logits,) = task.statistics(partial(predict, model), data.validation)
    words = logits[data.validation.targets >= 0]
    total = torch.nn.functional.kl_div((words / 2).log_softmax(1), words.softmax(1), reduction="sum")
    in_entities = sum(tag != "O" for _, _, true in found for tag in true)
    assert task.divergence([words[None] / 2], [words[None]]) == pytest.approx(float(total) / in_entities, rel=1e-3)


def test_tags_without_names_draw_a_warning(cases):
    placeholders = [f"LABEL_{at}" for at in range(len(texts.TAGS))]
    data = prepared(*cases["token_classification"][:2], label="none", classes=placeholders)[2]
    assert "every word counts as an entity" in data.warnings[0]


def test_a_reranker_without_labels_takes_a_test_set(cases):
    folder, file, _ = cases["reranking"]
    task, model, data = prepared(folder, file, label="none", test=str(folder / file))
    with torch.no_grad():
        labels, statistics = task.label(partial(predict, model), data.test)
    assert task.score(statistics, labels) == 100


@pytest.mark.parametrize("label", ["relevance", "none"])
@torch.no_grad()
def test_a_rerankers_error_weighs_the_same_in_a_batch_of_passages_that_score_alike(cases, label):
    task, model, data = prepared(*cases["reranking"][:2], label=label)
    (scores,) = task.statistics(partial(predict, model), data.validation)
    if label != "none":
        task.check_labels([scores], data.validation.targets)
    for batch in (scores, scores.sort(0).values[100:104]):
        assert task.divergence([batch + scores.std(correction=0)], [batch]) == pytest.approx(3.5, rel=1e-4)


def test_entities_are_read_from_iobes_and_from_tags_without_a_prefix():
    tags = ("O", "B-X", "I-X", "E-X", "S-X", "NOUN")
    found = _entities(np.array([1, 2, 3, 4, 4, 0, 5, 5, 1, 2]), np.array([0] * 9 + [1]), tags)
    assert sorted(each[:2] for each in found) == [(0, 2), (3, 3), (4, 4), (6, 6), (7, 7), (8, 8), (9, 9)]


def test_answers_are_the_best_spans_of_any_window(cases):
    folder, file, found = cases["question_answering"]
    assert score_of(folder, file) == pytest.approx(100 * np.mean([token_f1(*each) for each in found]))
    exact = np.mean([token_f1(*each) == 1 for each in found])
    assert 30 < score_of(folder, file, settings={"metric": "exact_match"}) == pytest.approx(100 * exact)

    split, encode = prepared(folder, file)[2].validation, texts.tokenizer()
    assert len(split) > 1.5 * len(found)
    whole = [(row, span) for row, span in enumerate(split.labels["span"]) if span.any()]
    assert len(whole) > 0.8 * len(found)
    for row, (first, last) in whole:
        start, end = split.labels["offsets"][row, [first, last], [0, 1]]
        question = split.labels["question"][row]
        assert question.answers[0].strip() in question.context[start:end]
        assert (
            encode.decode(split.arrays["input_ids"][row, first : last + 1]).lstrip("#") == question.context[start:end]
        )


def test_a_question_may_have_no_answer_only_where_some_have_none(cases):
    task, _, data = prepared(*cases["question_answering"][:2])
    targets = take(data.validation.targets, torch.arange(1))
    logits = torch.zeros(targets["offsets"].shape[:2]).index_fill(1, torch.tensor(0), 5.0)
    targets["question"] = np.array([type(targets["question"][0])(0, targets["question"][0].context, ())])
    assert task.score([logits, logits], targets) == 0
    task.adapt([logits, logits], targets)
    assert task.score([logits, logits], targets) == 100


@pytest.mark.parametrize(("text", "start", "answers"), [("", -1, ()), ("w2", "3", ("w2",))])
def test_an_empty_answer_is_none_and_an_offset_may_be_quoted(cases, text, start, answers):
    folder = cases["question_answering"][0]
    (folder / "one.json").write_text(SQUAD % json.dumps([{"text": text, "answer_start": start}]))
    assert prepared(folder, "one.json")[2].validation.labels["question"][0].answers == answers


@pytest.mark.parametrize("name", texts.CASES)
@torch.no_grad()
def test_the_checkpoint_chooses_the_task_which_tells_a_right_model_from_noise(cases, name):
    inputs = load_inputs(config_of(*cases[name][:2]))
    task, model, split = inputs.task, inputs.original.model, inputs.data.validation
    (score, original), (_, near), (worse, far) = (task.evaluate(noisy(model, each), split) for each in (0, 0.1, 100))
    assert (inputs.config.task, worse < score - 20) == (name, True)
    assert not task.near_chance(original, split.targets)
    assert 0 < task.standard_error(original, split.targets) < 15
    assert task.divergence(original, original) == pytest.approx(0, abs=1e-5)
    assert 0 < task.divergence(near, original) < task.divergence(far, original)
    assert (task.are_alike(original, original), task.are_alike(near, original)) == (True, False)
    some = torch.tensor([7, 2, 11])
    torch.testing.assert_close(task.statistics(noisy(model, 0), split, some), take(original, some))


@pytest.mark.parametrize("name", texts.CASES)
@torch.no_grad()
def test_without_labels_the_original_agrees_with_itself(cases, name):
    task, model, data = prepared(*cases[name][:2], scored=False, label="none")
    assert (task.metric, data.train.labelled) == ("neighbours" if name == "embedding" else "agreement", False)
    assert task.evaluate(noisy(model, 0), data.validation)[0] == pytest.approx(100)
    assert task.evaluate(noisy(model, 3), data.validation)[0] < 95


@pytest.mark.parametrize("name", texts.CASES)
def test_padding_counts_in_no_loss_or_divergence_and_samples_have_none(cases, name):
    task, model, data = prepared(*cases[name][:2])
    inputs, targets = data.train.batch(torch.arange(16))
    assert not inputs["attention_mask"].all()
    padded = {key: nn.functional.pad(tensor, (0, 5)) for key, tensor in inputs.items()}
    padded["input_ids"] = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, 9)
    teacher = pickle.loads(pickle.dumps(model))
    with torch.no_grad():
        teacher.base_model.encoder.layer[0].output.dense.weight.neg_()
    found = []
    for batch in (inputs, padded):
        outputs, loss = task.training_step(model, batch, targets, ())
        found.append((task.divergence(outputs, forward(teacher, batch), 2), loss))
    assert found[0][0] > 0.01
    torch.testing.assert_close(*found)
    for count in (3, 500):
        assert data.train.sample(count)[0]["attention_mask"].all()
    assert all(inputs["attention_mask"].all() for _, inputs, _ in data.validation.chunks())


@pytest.mark.parametrize("name", texts.CASES)
def test_a_pruned_model_is_distilled_exported_and_scored(cases, name):
    config = config_of(*cases[name][:2], label="none", settings={"train": {"batch_size": 8, "lr": 0.001}})
    baseline, trial = tried_here(config, UserObjects(), 0.5, 2)
    assert (baseline.score, trial.metrics.macs < 0.7 * baseline.macs) == (pytest.approx(100, abs=0.5), True)
    assert trial.examples > 0
    assert 0 < trial.metrics.score < 100


def test_the_default_split_keeps_sentences_queries_and_paragraphs_on_one_side(cases):
    def sides(name, key):
        data = prepared(*cases[name][:2], scored=False)[2]
        return [set(key(split)) for split in (data.train, data.validation)]

    for train, validation in (
        sides("embedding", lambda split: map(tuple, split.arrays["input_ids"])),
        sides("reranking", lambda split: split.labels[:, 0]),
        sides("question_answering", lambda split: (each.context for each in split.labels["question"])),
    ):
        assert (len(train) > len(validation) > 1, train & validation) == (True, set())


def test_plain_texts_need_no_word_of_labels(cases):
    lines = texts.sentences(60, 5, fewest=4)
    for name, metric in (("embedding", "neighbours"), ("token_classification", "agreement")):
        folder = cases[name][0]
        (folder / "plain.txt").write_text("\n\n".join(lines))
        texts.write_table(folder / "plain.csv", ("id", "text"), enumerate(lines))
        for file, warnings in (("plain.txt", 0), ("plain.csv", 1)):
            inputs = load_inputs(config_of(folder, file, scored=False))
            assert (inputs.task.metric, len(inputs.data.train), len(inputs.warnings)) == (metric, 48, warnings)
        # Plain texts train, and labelled ones score.
        data = prepared(folder, "plain.txt", validation=str(folder / cases[name][1]))[2]
        assert (len(data.train), data.train.labelled, data.validation.labelled) == (60, False, True)


def test_neighbours_are_reported_beside_spearman(cases):
    task, model, data = prepared(*cases["embedding"][:2])
    with torch.no_grad():
        original, changed = (task.statistics(noisy(model, each), data.validation) for each in (0, 1))
    assert task.other_scores(original, original, data.validation.targets) == {"neighbours": 100}
    assert 20 < task.other_scores(changed, original, data.validation.targets)["neighbours"] < 95


def test_a_checkpoints_prompt_pooling_and_dense_layer_are_used(tmp_path):
    model = texts.saved(tmp_path, "BertForMaskedLM").bert
    modes = ["lasttoken", "max", "cls", "weightedmean", "mean_sqrt_len_tokens"]
    prompts = {"prompts": {"query": "w1 w2 "}, "default_prompt_name": "query", "truncate_dim": 12}
    dense = texts.save_modules(tmp_path, {"pooling_mode": modes, "include_prompt": False}, prompts)
    lines = texts.sentences(20, 0, most=60)
    (tmp_path / "plain.txt").write_text("\n".join(lines))
    wanted = []
    for line in lines:
        inputs = texts.tokenizer()(f"w1 w2 {line}", truncation=True, max_length=40, return_tensors="pt")
        tokens = model(**inputs).last_hidden_state[0, 3:]
        weights = torch.arange(4.0, len(tokens) + 4)
        pooled = [tokens[-1], tokens.amax(0), tokens[0], weights @ tokens / weights.sum()]
        wanted.append(dense(torch.cat([*pooled, tokens.sum(0) / len(tokens) ** 0.5])).tanh())
    wanted = nn.functional.normalize(torch.stack(wanted))[:, :12]
    _, loaded, data = prepared(tmp_path, "plain.txt")
    torch.testing.assert_close(data.validation.targets, nn.functional.normalize(wanted))
    torch.testing.assert_close(forward(loaded, data.train.batch(torch.arange(20))[0])[0], wanted)


def test_a_sentence_encoder_need_not_name_its_architecture_and_must_not_be_another_kind_of_model(tmp_path):
    texts.saved(tmp_path, "BertModel")
    texts.save_modules(tmp_path, {"pooling_mode_cls_token": True})
    (tmp_path / "plain.txt").write_text("\n".join(texts.sentences(8, 0)))
    stated = tmp_path / "tiny/config.json"
    stated.write_text(json.dumps(json.loads(stated.read_text()) | {"architectures": None}))
    assert prepared(tmp_path, "plain.txt")[0].metric == "neighbours"
    texts.save_modules(tmp_path, {"pooling_mode_cls_token": True}, {"model_type": "CrossEncoder"})
    with pytest.raises(InputError, match="is a CrossEncoder made of modules"):
        prepared(tmp_path, "plain.txt")


def test_a_cross_encoder_is_served_with_its_own_activation(cases, tmp_path):
    folder, file, _ = cases["reranking"]
    shutil.copytree(folder / "tiny", tmp_path / "tiny")
    files = {
        "modules.json": b'[{"path": "", "type": "sentence_transformers.base.modules.transformer.Transformer"}]',
        "config_sentence_transformers.json": b'{"activation_fn": "torch.nn.modules.linear.Identity"}',
    }
    for name, content in files.items():
        (tmp_path / "tiny" / name).write_bytes(content)
    served = load_inputs(config_of(tmp_path, str(folder / file))).files
    assert {name: served[f"hf/{name}"].read() for name in files} == files


class Bag(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(len(texts.VOCABULARY), 8)

    def forward(self, input_ids, attention_mask):
        return (self.table(input_ids) * attention_mask[..., None]).sum(1)


class Closeness(automc.Task):
    def score(self, outputs, targets):
        return -(outputs - targets).abs().mean()


@pytest.mark.parametrize("tokenizer", ["tiny", "tiny/tokenizer.json"])
@torch.no_grad()
def test_a_model_and_a_task_of_ones_own_take_a_tokenizer_and_no_labels(cases, tokenizer):
    folder, lines, model = cases["embedding"][0], texts.sentences(30, 1), Bag()
    (folder / "own.txt").write_text("\n".join(lines))
    data = dict.fromkeys(("train", "validation"), str(folder / "own.txt")) | {"tokenizer": str(folder / tokenizer)}
    inputs = load_inputs(load_config({"data": data}), UserObjects(model, task=Closeness()))
    encoded = texts.tokenizer()(lines, padding=True, return_tensors="pt")
    torch.testing.assert_close(inputs.data.validation.targets, [model(encoded.input_ids, encoded.attention_mask)])
    score = inputs.task.evaluate(lambda batch: [model(**batch) + 2], inputs.data.validation)[0]
    assert (score, list(inputs.files)) == (pytest.approx(-2), ["tokenizer.json"])


def test_a_task_of_ones_own_is_not_distilled_at_padding(cases):
    config = config_of(*cases["embedding"][:2], label="none", text="sentence1")
    inputs = load_inputs(config, UserObjects(task=Closeness()))
    task, model, split, rows = inputs.task, inputs.original.model, inputs.data.train, torch.arange(8)
    batch, targets = split.batch(rows)
    assert not batch["attention_mask"].all()
    # As the teacher's are cached: computed without padding, and then padded with zeros.
    unpadded = split.answered_by(partial(predict, model), rows)
    assert task.divergence(task.training_step(model, batch, targets, ())[0], unpadded) < 1e-8


class Wrapper(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **inputs):
        return self.model(**inputs).logits


@pytest.mark.parametrize("tokenizer", ["tiny", "tiny/tokenizer.json"])
def test_a_cross_encoder_of_ones_own_is_told_its_two_texts_apart(cases, tokenizer):
    folder, file, _ = cases["reranking"]
    _, model, wanted = prepared(folder, file)
    data = dict.fromkeys(("train", "validation"), str(folder / file)) | {"tokenizer": str(folder / tokenizer)}
    found = load_inputs(load_config({"task": "reranking", "data": data}), UserObjects(Wrapper(model))).data
    np.testing.assert_equal(found.train.arrays, wanted.train.arrays)


def test_the_inputs_do_not_depend_on_the_first_text(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({"<pad>": 0, "a": 1}, []))
    tokenizer = tokenizer_of(tmp_path, backend, Wrapper(Bag()))
    # This tokenizer drops what it does not know, and adds no separator.
    for second in ("a", "?"):
        assert "token_type_ids" in tokenizer(["a", "a"], [second, "a"])
    assert "token_type_ids" not in tokenizer(["a"])


def test_a_tokenizer_is_served_with_settings_that_transformers_4_reads(tmp_path):
    saved = transformers.PreTrainedTokenizerFast(
        tokenizer_object=texts.tokenizer().backend_tokenizer, pad_token="[PAD]", extra_special_tokens=["[E1]"]
    )
    saved.save_pretrained(tmp_path)
    files = Tokenizer("data.tokenizer", str(tmp_path), {}, Bag(), None).original_files()
    settings = json.loads(files["tokenizer_config.json"])
    assert (settings["tokenizer_class"], settings["additional_special_tokens"]) == ("PreTrainedTokenizerFast", ["[E1]"])
    assert "extra_special_tokens" not in settings


def test_texts_are_tokenized_as_transformers_does(cases):
    folder, file, _ = cases["reranking"]
    rows = [line.split(",")[:2] for line in (folder / file).read_text().splitlines()[1:]]
    wanted = texts.tokenizer()(*map(list, zip(*rows, strict=True)), padding=True, truncation=True, max_length=12)
    found = prepared(folder, file, max_length=12)[2].train.arrays
    assert [(name, array.tolist()) for name, array in found.items()] == list(wanted.items())


SQUAD = '{"data": [{"paragraphs": [{"context": "w1 w2", "qas": [{"id": "q7", "question": "w3", "answers": %s}]}]}]}'


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("token_classification", "a.conll", "w1 O\n\nw2 B-CAR\n", "from line 3: the tag 'B-CAR' is not one of"),
        ("token_classification", "a.txt", "w1 O\n\n" * 10 + "w2\n", "from line 21: the tag '' is not one of"),
        ("token_classification", "a.jsonl", '{"tokens": ["w1", "w2"], "tags": ["O"]}', "2 words need as many tags"),
        ("question_answering", "a.json", '{"rows": []}', "not laid out as SQuAD is"),
        ("question_answering", "a.json", "{}\n{}", "is not JSON"),
        ("question_answering", "a.json", SQUAD % '[{"text": "w9", "answer_start": 0}]', "q7: the answer 'w9' is not"),
        ("question_answering", "a.json", SQUAD % '["w1"]', "need `text` and `answer_start`"),
        ("reranking", "a.csv", "query,passage,label\nw1,w2,1\nw3,w4,0\n", "passages that differ in relevance"),
        ("reranking", "a.txt", "w1 w2\n", "takes 2 column"),
        ("embedding", "a.csv", "left,right\nw1,w2\n", "Set data.text"),
        ("embedding", "a.csv", "sentence1,sentence2,score\nw1,w2,1\nw3,w4,1\n", "pairs whose scores differ"),
        ("embedding", "a.csv", "sentence1,sentence2,score\n", "no examples"),
        ("embedding", "a.txt", "\n \n", "is empty"),
    ],
)
def test_bad_data_is_named(cases, name, file, content, message):
    (cases[name][0] / file).write_text(content)
    with pytest.raises(InputError, match=message):
        prepared(cases[name][0], file)


def test_entities_match_a_pattern_on_random_tags():
    draw = random.Random(0)
    for _ in range(200):
        words = draw.choices(range(len(texts.TAGS)), k=draw.randint(1, 9))
        found = _entities(np.array(words), np.zeros(len(words)), tuple(texts.TAGS))
        wanted = entities_by_pattern([texts.TAGS[at] for at in words])
        assert {((6 * first, 6 * last + 6), kind) for first, last, kind in found} == wanted
