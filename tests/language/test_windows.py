import json

import pytest

from automc.config import DataConfig
from automc.core import InputError
from automc.data.text import _windows, load_windows
from automc.models.language import LanguageTokenizer
from tests import language_models

TEXT = language_models.text(600)
CHAT = [{"role": "user", "content": "the model runs"}, {"role": "assistant", "content": "a small token"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    language_models.tokenizer_of("llama3").save_pretrained(folder)
    return LanguageTokenizer(str(folder), {})


@pytest.fixture
def read(tokenizer, tmp_path):
    def read(name, content, **settings):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_windows(DataConfig(train=str(tmp_path / name), **settings), tokenizer, 32)

    return read


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records)


def test_every_window_begins_as_a_text_does_and_the_end_is_held_out(read, tokenizer):
    windows, tokens = read("a.txt", TEXT), tokenizer.encode(TEXT)
    assert windows.train[:, 0].unique().tolist() == tokenizer.opening == [1]
    trained, held_out = (each[:, 1:].flatten().tolist() for each in (windows.train, windows.validation))
    assert trained == tokens[: len(trained)]
    assert held_out == tokens[-(len(tokens) // 10) :][: len(held_out)]


def test_files_as_people_save_them_give_the_clean_files_tokens(read):
    assert read("b.TXT", "\ufeff" + TEXT.replace("\n", "\r\n")).digest == read("a.txt", TEXT).digest
    texts = [each.strip() for each in TEXT.split("\n") if each.strip()]
    clean = read("a.jsonl", lines(*({"text": each} for each in texts))).digest
    assert (
        read("b.jsonl", "\n" + lines(*({"id": 1, "Text": each} for each in [*texts, "", None])) + "\n").digest == clean
    )
    assert read("c.ndjson", lines(*texts)).digest == clean
    assert read("d.jsonl", lines(*({"body": each} for each in texts)), text="body").digest == clean
    assert read("e.csv", "id;Text\n" + "".join(f'1;"{each}"\n' for each in texts)).digest == clean


def test_chats_go_through_the_models_template(read, tokenizer):
    windows = read("a.jsonl", lines(*[{"messages": CHAT}] * 9))
    wanted = tokenizer.encode("<|start|>user\nthe model runs</s>\n<|start|>assistant\na small token</s>\n")
    assert windows.train[0, 1:].tolist() == (9 * wanted)[:31]
    assert read("b.jsonl", lines(*[CHAT] * 9)).digest == windows.digest


def test_a_template_that_holds_the_date_leaves_the_data_the_same(read, tokenizer, monkeypatch):
    today, render = read("a.jsonl", lines(*[CHAT] * 9)), tokenizer.render_chat
    monkeypatch.setattr(tokenizer, "render_chat", lambda messages: "2031 " + render(messages))
    assert read("a.jsonl", lines(*[CHAT] * 9)).digest == today.digest != read("a.jsonl", lines(*[CHAT] * 8)).digest


def test_large_data_is_sampled_from_all_over_and_of_every_kind(read, tokenizer, monkeypatch):
    content = lines(*["the model runs", "the model reads"] * 100, *["a small token"] * 200)
    monkeypatch.setitem(_windows._MOST_BYTES, "train", len(content) // 4)
    tokens = read("a.jsonl", content).train.flatten().tolist()
    assert all(22 <= tokens.count(tokenizer.encode(word)[-1]) <= 28 for word in (" runs", " reads"))
    assert tokenizer.encode(" token")[-1] in tokens


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "", "holds no text"),
        ("a.txt", "the model", "needs at least 16"),
        ("a.txt", TEXT.encode("utf-16"), "not UTF-8"),
        ("a.txt", ("the model " * 50).encode("utf-16-le"), "not UTF-8"),
        ("a.pdf", TEXT, "not supported for a language model"),
        ("a.jsonl", lines("the model") + "{'text': 1}", "line 2: each line must be JSON"),
        ("a.jsonl", "[" * 100_000, "line 1: each line must be JSON"),
        ("a.jsonl", lines({"prompt": "a"}), "line 1 has no messages or text, only prompt"),
        ("a.jsonl", lines({"text": 5}), "line 1: expected a text, or a list of messages"),
        ("a.jsonl", lines({"messages": [{"from": "human"}]}), "line 1: expected a text, or a list of messages"),
        ("a.jsonl", lines("\ud800"), "line 1: .*surrogates"),
    ],
    ids=lambda value: str(value)[:12],
)
def test_bad_text_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(InputError, match=cause):
        read(name, content)
