"""Labels, classes and images are read right, or are refused by name."""

import os
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from automc.config import DataConfig, load_config
from automc.core import TASKS, InputError, UserObjects
from automc.data import ClassTargets, load_data
from automc.data.readers._files import read_files
from automc.engine.prepare._inputs import load_inputs
from tests.data.files import load, noise, png, whole

pytestmark = pytest.mark.filterwarnings("error")


def table(tmp_path, labels):
    (tmp_path / "t.csv").write_text("x;label\n" + "".join(f"1;{label}\n" for label in labels))
    return dict.fromkeys(("train", "validation"), str(tmp_path / "t.csv"))


def folders(root, *names):
    for name in names:
        (root / name).mkdir(parents=True)
        (root / name / "0.png").write_bytes(png(noise(1)[0]))
    return str(root)


@pytest.mark.parametrize(
    "spelling", ["{:.6f}", "{:.3f}", "{:.18e}", "{:.2E}", "{}.", "+{}", "{},0000", "{:05.1f}", "{:02}", "{}\xa0"]
)
def test_a_whole_number_is_an_output_index_however_it_is_spelt(tmp_path, spelling):
    files = table(tmp_path, map(spelling.format, range(12)))
    assert load(**files).train.labels.tolist() == list(range(12))
    for classes in (list(range(12)), [spelling.format(at).strip() for at in range(12)]):
        if spelling != "{:02}" or isinstance(classes[0], str):
            assert load(**files, classes=classes[::-1]).train.labels.tolist() == list(range(12))[::-1]


def test_a_parquet_decimal_is_an_output_index(tmp_path):
    labels = pa.array([10.0, 2.0]).cast(pa.decimal128(9, 4))
    pq.write_table(pa.table({"x": [1, 2], "label": labels}), tmp_path / "t.parquet")
    assert load(train=str(tmp_path / "t.parquet"), validation=str(tmp_path / "t.parquet")).train.labels.tolist() == [
        10,
        2,
    ]


@pytest.mark.parametrize("labels", [["2.5", "10.5"], ["2,000", "10,000"], ["0,000", "1,000"], ["-1.0000", "1.0000"]])
def test_numbers_that_are_no_output_index_are_refused(tmp_path, labels):
    with pytest.raises(InputError, match=r"data\.classes"):
        load(**table(tmp_path, labels))


def test_numbered_folders_that_sort_as_text_draw_a_warning(tmp_path):
    root = folders(tmp_path, "2", "10")
    assert "sorted as text ('10', '2')" in load(train=root, validation=root).warnings[0]
    assert not load(train=root, validation=root, classes=[2, 10]).warnings


@pytest.mark.parametrize("as_folders", [False, True])
def test_fewer_names_than_outputs_are_refused_unless_they_are_listed_or_trained_here(tmp_path, as_folders):
    files = table(tmp_path, "ac")
    if as_folders:
        files = dict.fromkeys(files, folders(tmp_path / "images", "a", "c"))
    given = UserObjects(nn.Sequential(nn.Flatten(), nn.Linear(192 if as_folders else 1, 3)))
    with pytest.raises(InputError, match=r"names 2 classes, but the model has 3 outputs.*data\.classes"):
        load_inputs(load_config({"data": files}), given)
    listed = load_inputs(load_config({"data": files | {"classes": list("abc")}}), given)
    trained = load_inputs(load_config({"data": files, "pretrain": {"epochs": 1}}), given)
    assert (listed.data.train.labels.tolist(), trained.data.train.labels.tolist()) == ([0, 2], [0, 1])


def test_the_models_own_class_names_order_the_labels(tmp_path):
    config = DataConfig(**table(tmp_path, ["neutral", "entailment"]))
    data = load_data(config, 0, ClassTargets(("ENTAILMENT", "CONTRADICTION", "NEUTRAL")))
    assert (data.train.labels.tolist(), data.classes) == ([2, 0], ("entailment", "CONTRADICTION", "neutral"))
    assert load_data(config, 0, ClassTargets(("yes", "neutral"))).classes == ("entailment", "neutral")


@pytest.mark.parametrize("seed", range(5))
def test_shifted_or_swapped_classes_are_refused_and_a_weak_model_is_not(seed):
    torch.manual_seed(seed)
    task, targets = TASKS["classification"](), torch.randint(10, (400,))
    for strength in (0, 1, 3, 9):
        outputs = strength * torch.eye(10)[targets] + torch.randn(400, 10)
        task.check_labels([outputs], targets)
    task.check_labels([outputs.index_fill(1, torch.tensor([3, 4]), -9)], targets)
    for order in ([0, 1, 2, 3, 4, 5, 6, 7, 9, 8], [0, 1, 2, 3, 4, 5, 6, 9, 7, 8]):
        with pytest.raises(InputError, match=r"not in the order.*data\.classes"):
            task.check_labels([outputs], torch.tensor(order)[targets])


def test_a_class_is_the_same_in_either_unicode_form(tmp_path):
    composed, decomposed = (normalize(form, "été") for form in ("NFC", "NFD"))
    files = {"train": folders(tmp_path / "a", decomposed, "hiver"), "validation": folders(tmp_path / "b", composed)}
    data = load(**files)
    assert (data.classes, data.validation.labels.tolist()) == ((decomposed, "hiver"), [0])
    assert load(**files, classes=["hiver", composed]).train.labels.tolist() == [1, 0]
    assert load(**table(tmp_path, [composed, decomposed, "z"])).train.labels.tolist() == [0, 0, 1]


def test_a_class_folder_in_latin_1_is_refused_by_name(tmp_path):
    root = folders(tmp_path, os.fsdecode("été".encode("latin-1")), "hiver")
    with pytest.raises(InputError, match=r"\\xe9t\\xe9 is not UTF-8"):
        load(train=root, validation=root)


@pytest.mark.parametrize("name", ["t.tsv", "t.csv"])
@pytest.mark.parametrize("mark", ",;|")
def test_one_column_of_text_is_not_split_at_its_punctuation(tmp_path, name, mark):
    texts = [text.replace(",", mark) for text in ("Dry, slow", "Sad, wise", "It works", "Loud, dull, flat")]
    (tmp_path / name).write_text("\n".join(["Sentence", *texts]))
    config = DataConfig(train=str(tmp_path / name), text="sentence", label="none")
    assert read_files(config)["train"].texts == (texts,)


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("My reviews, 2024\n\nsentence\nDry, slow\nBad, sentence\n", ["Dry, slow", "Bad, sentence"]),
        ('sentence\n"Two,\nlines"\n"Yes, ""he"" said"\n', ["Two,\nlines", 'Yes, "he" said']),
        ('sentence\n"Yes," he said\n"No\n', ['"Yes," he said', '"No']),
    ],
)
def test_one_column_may_have_a_title_and_quotes(tmp_path, content, texts):
    (tmp_path / "t.csv").write_text(content)
    assert read_files(DataConfig(train=str(tmp_path / "t.csv"), text="sentence", label="none"))["train"].texts == (
        texts,
    )


def test_a_title_that_repeats_a_columns_name_is_still_a_title(tmp_path):
    (tmp_path / "t.csv").write_text("Sentence\nsentence,label\nIt works,1\n")
    assert read_files(DataConfig(train=str(tmp_path / "t.csv"), text="sentence"))["train"].texts == (["It works"],)


def test_one_column_of_decimal_commas_is_not_two_columns(tmp_path):
    (tmp_path / "t.csv").write_text("x\n1,5\n2,5\n3,25\n")
    with pytest.raises(InputError, match=r"line 2: .* comma is ambiguous"):
        load(train=str(tmp_path / "t.csv"), label="none")


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "opaque"])
def test_transparent_pixels_draw_a_warning(tmp_path, mode):
    ink = Image.new("RGBA", (8, 8), (0, 0, 0, 255 if mode == "opaque" else 0))
    ink.putpixel((3, 3), (0, 0, 0, 255))
    root = folders(tmp_path, "a", "b")
    (ink if mode == "opaque" else ink.convert(mode)).save(tmp_path / "b/ink.png")
    warnings = load(train=root, validation=root).warnings
    assert [f"1 image(s) have transparent pixels, such as {tmp_path}/b/ink.png" in each for each in warnings] == (
        [] if mode == "opaque" else [True]
    )


@pytest.mark.parametrize("image", [{}, {"size": 4, "channels": 3}])
def test_every_damaged_image_of_every_split_is_named_at_once(tmp_path, image):
    files = {name: folders(tmp_path / name, "a", "b") for name in ("train", "validation")}
    damaged = {"train/a/0.png": 60, "train/b/1.png": 100, "validation/b/1.png": 0}
    for name, length in damaged.items():
        (tmp_path / name).write_bytes(png(noise(1)[0])[:length])
    with pytest.raises(InputError, match="3 images cannot be used") as caught:
        load(**files, image=image)
    assert all(name in str(caught.value) for name in damaged)


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (("images", "masks"), "task: segmentation"),
        (("JPEGImages", "SegmentationClass"), "task: segmentation"),
        (("train/a", "val/a"), "a subfolder for each split"),
        (("LR", "HR"), "pairs of images"),
        (("images",), "Labels in a separate file"),
    ],
)
def test_folders_that_are_no_classes_are_refused_with_what_they_are(tmp_path, names, advice):
    root = folders(tmp_path, *names)
    with pytest.raises(InputError, match=advice):
        load(train=root, validation=root)


def test_other_layouts_and_files_are_refused_with_what_to_do(tmp_path):
    root = folders(tmp_path / "both", "images", "masks")
    assert load(train=root, validation=root, classes=["masks", "images"]).train.labels.tolist() == [1, 0]
    yolo = folders(tmp_path / "yolo", "images")
    (tmp_path / "yolo/labels").mkdir()
    (tmp_path / "tables").mkdir()
    for name in ("data.yaml", "t.xlsx", "tables/a.parquet"):
        (tmp_path / name).touch()
    advice = {yolo: "task: detection", "data.yaml": "task: detection", "t.xlsx": "as CSV", "tables": r"\*\.parquet"}
    for name, words in advice.items():
        with pytest.raises(InputError, match=words):
            load(train=str(tmp_path / name))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("shape", [(6, 5), (6, 3, 4, 4)])
def test_inputs_of_any_precision_become_float32(dtype, shape):
    dataset = TensorDataset(torch.randn(shape).to(dtype), torch.randn(6, 2).to(dtype))
    data = load({"train": dataset, "validation": DataLoader(dataset, 4)}, task="regression")
    for split in (data.train, data.validation):
        torch.testing.assert_close((whole(split), split.targets), tuple(each.float() for each in dataset.tensors))


def test_a_table_of_twenty_thousand_columns_is_read_by_name(tmp_path):
    values, names = np.random.default_rng(0).integers(12, size=(12, 20_000)), [f"g{at}" for at in range(20_000)]
    np.savetxt(tmp_path / "t.csv", values, "%d", ",", header=",".join(["label", *names[1:]]), comments="")
    data = load(train=str(tmp_path / "t.csv"), features=[name.upper() for name in names[:0:-1]])
    rows = torch.cat([whole(data.train), whole(data.validation)]).tolist()
    assert sorted(rows) == sorted(values[:, :0:-1].tolist())


def test_a_rectangle_is_height_by_width():
    picture = Image.fromarray(noise(1, side=32)[0])
    data = load({"train": [(picture, 0)] * 5}, image={"size": [8, 20], "resize": "stretch", "mean": 0.5, "std": 0.25})
    expected = (torch.tensor(np.array(picture.resize((20, 8), Image.Resampling.BILINEAR))) / 255 - 0.5) / 0.25
    torch.testing.assert_close(whole(data.train)[0], expected.permute(2, 0, 1))
    assert (data.preprocessing["size"], whole(data.train.resized((4, 10))).shape[2:]) == ([8, 20], (4, 10))
