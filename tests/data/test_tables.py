import csv
import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from automc.config import DataConfig
from automc.core import InputError
from automc.data.readers._files import read_files
from tests.data.files import load, noise, png, whole

CLEAN = "a,b,label\n1.5,2,cat\n-3,4e1,dog\n5,6,cat\n"


def read(tmp_path, text, name="t.csv", task="classification", **settings):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    path = str(tmp_path / name)
    return load(task=task, **{"train": path, "validation": path} | settings)


@pytest.mark.parametrize(
    "text",
    [
        *(CLEAN.replace(",", separator) for separator in (",", ";", "\t", "|", ", ")),
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("-3", "\N{MINUS SIGN}3"),
        "My pets\n\n" + CLEAN.replace("label", " LABEL "),
        "sep=;\n" + CLEAN.replace(",", ";"),
        "Pets,,,,\n,,,,\n" + "".join(f",{line},\n\n" for line in CLEAN.splitlines()),
        '"a","b","label"\n"1.5","2","cat"\n"-3","4e1","dog"\n"5","6","cat"',
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(tmp_path, text):
    data = read(tmp_path, text)
    assert whole(data.train).tolist() == [[1.5, 2], [-3, 40], [5, 6]]
    assert (data.train.targets.tolist(), data.classes) == ([0, 1, 0], ("cat", "dog"))
    assert data.preprocessing["features"] == ["a", "b"]


@pytest.mark.parametrize("seed", range(3))
def test_every_format_and_order_of_columns_gives_the_same_data(tmp_path, seed):
    random = np.random.default_rng(seed)
    columns = {f"x{at}": random.normal(size=20).tolist() for at in range(4)} | {"label": [7, 3] * 10}
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    names = random.permutation(list(columns)).tolist()
    rows = [{name.upper(): columns[name][row] for name in names} for row in range(20)]
    (tmp_path / "v.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with (tmp_path / "x.tsv").open("w") as file:
        csv.writer(file, delimiter="\t").writerows([names, *(row.values() for row in rows)])
    data = load(
        **{
            key: str(tmp_path / name)
            for key, name in {"train": "t.parquet", "validation": "v.jsonl", "test": "x.tsv"}.items()
        }
    )
    for split in (data.train, data.validation, data.test):
        torch.testing.assert_close(whole(split), torch.tensor([columns[f"x{at}"] for at in range(4)]).T)
        assert split.targets.tolist() == columns["label"]


@pytest.mark.parametrize(
    ("text", "settings", "message"),
    [
        (CLEAN.replace("4e1", ""), {}, "line 3: the feature 'b' is empty"),
        (CLEAN.replace("4e1", "NaN"), {}, "line 3: .* not a finite number"),
        (CLEAN.replace("4e1", "1e39"), {}, "line 3: .* not a finite number"),
        (CLEAN.replace(",", ";").replace("1.5", "1,5"), {}, "line 2: .*'1,5', whose comma"),
        (CLEAN.replace("dog", ""), {}, "line 3: the label is missing"),
        (CLEAN.replace("dog", "Cat"), {}, "'Cat' and 'cat' look alike"),
        (CLEAN.replace("cat", "1").replace("dog", "NA"), {}, "line 3: the label 'NA'"),
        (CLEAN + "7,8\n", {}, "line 5: the header has 3 cells, but this row has 2"),
        (CLEAN + "7,8,cat,9\n", {}, "line 5: the header has 3"),
        (CLEAN.replace("dog", '"dog'), {}, "unexpected end of data"),
        (CLEAN.replace("a,b", "a,a"), {}, "2 columns named 'a'"),
        (CLEAN.replace("a,b", ",b"), {}, "column with no name"),
        (CLEAN.encode("utf-16"), {}, "not UTF-8"),
        ("\n \n", {}, "is empty"),
        ("a,b,label\n", {}, "no examples"),
        (CLEAN, {"label": "kind"}, "no column 'kind'. Set data.label to one of: a, b, label"),
        (CLEAN, {"label": ["b", "label"]}, "multilabel"),
        (CLEAN, {"features": ["z*"]}, "no column 'z"),
        (CLEAN, {"features": ["label"]}, "which is a label"),
        (CLEAN, {"task": "regression"}, "line 2: the label 'label' is 'cat'"),
        (CLEAN, {"task": "multilabel", "label": "b", "features": "a"}, "line 2: .* only 0 and 1"),
        ('{"a": 1, "label": 0}\n\n{"label": 1}', {"name": "t.jsonl"}, "line 3: the feature 'a' is empty"),
        ('{"a": 1, "a": 2}', {"name": "t.jsonl"}, "line 1: .* repeated"),
        ('[{"a": 1}]', {"name": "t.jsonl"}, "line 1: .* not a list"),
        pytest.param("[" * 100_000, {"name": "t.jsonl"}, "line 1: each line", id="deep"),
    ],
)
def test_a_mistake_is_named_with_its_line(tmp_path, text, settings, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text, **settings)


def test_several_labels_are_matched_by_pattern_and_named(tmp_path):
    data = read(tmp_path, "is b,mass [kg],is a\nTRUE,2,0\nfalse,3,1.0\n", task="multilabel", label="IS *")
    assert (data.classes, data.train.targets.tolist()) == (("is b", "is a"), [[1, 0], [0, 1]])
    assert data.train.batch(torch.tensor([1]))[1].tolist() == [[0, 1]]


def test_the_training_file_orders_the_labels_unless_classes_do(tmp_path):
    (tmp_path / "v.csv").write_text("Y2,y,Y1\n20,0,10\n")
    settings = {"task": "regression", "label": "Y?", "validation": str(tmp_path / "v.csv")}
    assert read(tmp_path, "y,Y1,Y2\n0,1,2\n", **settings).validation.targets.tolist() == [[10, 20]]
    assert read(tmp_path, "y,Y1,Y2\n0,1,2\n", classes=["Y2", "Y1"], **settings).train.targets.tolist() == [[2, 1]]
    assert read(tmp_path, "y,Y\n0,1\n", task="regression", label="Y").preprocessing["features"] == ["y"]


def test_a_row_id_draws_a_warning_and_a_measurement_does_not(tmp_path):
    rows = "".join(f"{at + 1},{at * 7},{at * 7},{at % 2}\n" for at in range(30))
    warnings = read(tmp_path, f"n,userId,width,label\n{rows}").warnings
    assert [warning.split("'")[1] for warning in warnings] == ["n", "userId"]


@pytest.mark.parametrize("seed", range(5))
def test_a_group_stays_on_one_side_of_the_default_split(tmp_path, seed):
    people = np.random.default_rng(seed).integers(40, size=300)
    (tmp_path / "t.csv").write_text("who,x,label\n" + "".join(f"p{each},{each},{each % 2}\n" for each in people))
    data = load(train=str(tmp_path / "t.csv"), group="who", seed=seed)
    train, held = (set(whole(split).flatten().tolist()) for split in (data.train, data.validation))
    assert not train & held
    assert (len(data.train) + len(data.validation), len(held), sum(each % 2 for each in held)) == (300, 8, 4)


def test_the_default_split_of_a_regression_covers_its_range(tmp_path):
    rows = "".join(f"{at / 3},{at}\n" for at in range(200))
    data = read(tmp_path, f"x,label\n{rows}", task="regression", validation=None)
    assert np.bincount(data.validation.labels[:, 0].astype(int) // 20).tolist() == [4] * 10


def test_only_training_data_may_lack_labels_unless_none_has_any(tmp_path):
    (tmp_path / "bare.csv").write_text("b,a\n1,2\n3,4\n")
    bare = str(tmp_path / "bare.csv")
    data = read(tmp_path, CLEAN, train=bare)
    assert (data.train.labelled, data.validation.labelled, "no labels" in data.warnings[0]) == (False, True, True)
    with pytest.raises(InputError, match=r"bare.csv has no column 'label'"):
        read(tmp_path, CLEAN, validation=bare)
    (tmp_path / "photos").mkdir()
    for at, pixels in enumerate(noise(10)):
        (tmp_path / f"photos/{at}.png").write_bytes(png(pixels))
    data = load(train=str(tmp_path / "photos"), label="none")
    assert (len(data.train), len(data.validation), data.validation.labelled) == (8, 2, False)
    tensors = torch.utils.data.TensorDataset(torch.zeros(10, 3))
    assert len(load({"train": torch.utils.data.DataLoader(tensors, 4)}, label="none").train) == 8
    with pytest.raises(InputError, match=r"data\.label=none"):
        load({"train": tensors})


@pytest.mark.parametrize(
    ("texts", "quoted"),
    [
        (['"Yes," he said, twice', "plain, too", '"whole"'], False),
        (['"it opens, here', "goes on, and", 'closes, here"'], False),
        (['"Yes," he said', "two\nlines", "a\ttab"], True),
        (['"Yes," he said', "plain", '"whole"'], True),
    ],
)
def test_quotes_in_a_tsv_are_text_or_syntax(tmp_path, texts, quoted):
    table = pd.DataFrame({"text": texts, "label": 0})
    text = table.to_csv(
        sep="\t", index=False, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE, quotechar='"' if quoted else "'"
    )
    (tmp_path / "t.tsv").write_text(text)
    assert read_files(DataConfig(train=str(tmp_path / "t.tsv"), text="text"))["train"].texts == (texts,)
