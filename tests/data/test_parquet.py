import io
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from automc.core import InputError
from tests.data.files import load, noise, parquet, pixels, png, whole

CIFAR = Path(__file__).parents[3] / "shared/data/cifar10/validation.parquet"


def test_shards_are_read_in_order_from_a_folder_with_brackets(tmp_path):
    folder = tmp_path / "data [old]"
    folder.mkdir()
    images = noise(700)
    parquet(folder / "b.parquet", list(range(300, 700)), map(png, images[300:]))
    parquet(folder / "a.parquet", list(range(300)), map(png, images[:300]))
    (folder / "._a.parquet").write_text("left by macOS")
    data = load(train=str(folder / "*.parquet"), validation=str(folder / "a.parquet"))
    assert np.array_equal(pixels(data.train), images)
    assert data.train.targets.tolist() == list(range(700))
    assert (len(data.validation), data.test, data.classes, data.default_split) == (300, None, (), False)


@pytest.mark.parametrize("form", ["binary", "path"])
def test_the_image_column_is_found_by_type(tmp_path, form):
    (tmp_path / "a.png").write_bytes(png(noise(1)[0]))
    cell = png(noise(1)[0]) if form == "binary" else {"bytes": None, "path": "a.png"}
    path = str(tmp_path / "a.parquet")
    pq.write_table(pa.table({"id": ["x"], "photo": [cell], "kind": [3]}), path)
    assert np.array_equal(pixels(load(train=path, validation=path, label="kind").train), noise(1))


@pytest.mark.skipif(not CIFAR.exists(), reason="needs ../shared/data/cifar10")
def test_cifar_equals_a_plain_reading():
    mean, std = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
    data = load(train=str(CIFAR), validation=str(CIFAR), image={"size": 32, "mean": mean, "std": std}, augment=["flip"])
    table = pq.read_table(CIFAR)
    plain = np.stack([Image.open(io.BytesIO(row["bytes"])).convert("RGB") for row in table["image"].to_pylist()])
    assert np.abs(whole(data.train).numpy() - ((plain / 255 - mean) / std).transpose(0, 3, 1, 2)).max() < 1e-6
    assert data.train.targets.tolist() == table["label"].to_pylist()


@pytest.mark.parametrize(
    ("train", "validation", "classes", "targets", "outputs"),
    [
        (["dog", "cat", "Zebra"], ["dog"], None, [2], ("Zebra", "cat", "dog")),
        (["2", "10"], [2], None, [2], ()),
        ([7, 3], ["7"], None, [7], ()),
        ([7.0, 3.0], [True], None, [1], ()),
        ([217, 0], ["217"], [217, "0"], [0], (217, "0")),
        ([-1, 1], [1, -1], [-1, 1], [1, 0], (-1, 1)),
    ],
)
def test_labels_map_to_outputs(tmp_path, train, validation, classes, targets, outputs):
    train, validation = parquet(tmp_path / "t.parquet", train), parquet(tmp_path / "v.parquet", validation)
    data = load(train=train, validation=validation, classes=classes)
    assert (data.validation.targets.tolist(), data.classes) == (targets, outputs)


@pytest.mark.parametrize(
    ("labels", "settings", "message"),
    [
        ([0, 5], {"classes": [0, 1]}, r"a.parquet, row 1: the label 5 is not in data.classes \(0, 1\)"),
        ([0, None], {}, "row 1: the label is missing"),
        (["a", " "], {}, "row 1: the label is missing"),
        ([0, -1], {}, "row 1: the label -1 is not an output index"),
        ([0.0, 0.5], {}, "row 1: a label must be one whole number or text"),
        ([], {}, "train data holds no examples"),
        ([0], {}, "too few"),
        ([7, 7], {"classes": [7, "7"]}, "twice"),
        ([0, 1], {"label": "y"}, "no column 'y'.*image, label"),
        ([0, 1], {"image": {"mean": [0, 0], "std": [1, 1]}}, "mean has 2 values"),
        ([0, 1], {"image": {"size": 1_000_000}}, "GB of disk"),
    ],
)
def test_bad_tables_are_refused(tmp_path, labels, settings, message):
    with pytest.raises(InputError, match=message):
        load(train=parquet(tmp_path / "a.parquet", labels), **settings)


def test_a_text_label_must_occur_in_train(tmp_path):
    with pytest.raises(InputError, match=r"v.parquet, row 0: the label 'Cat' is not in the training data"):
        load(train=parquet(tmp_path / "t.parquet", ["cat", "dog"]), validation=parquet(tmp_path / "v.parquet", ["Cat"]))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (None, "is missing"),
        (b"text", "not an image"),
        (png(noise(1)[0])[:100], "cannot be read"),
        (png(noise(1, side=9)[0]), "9×9, but the first is 8×8. Set data.image.size"),
    ],
    ids=["null", "text", "truncated", "size"],
)
def test_a_bad_image_is_named_by_file_and_row(tmp_path, image, message):
    parquet(tmp_path / "a.parquet", [0, 1, 0])
    parquet(tmp_path / "b.parquet", [0, 1], [png(noise(1)[0]), image])
    with pytest.raises(InputError, match=f"b.parquet, row 1: .*{message}"):
        load(train=str(tmp_path / "*.parquet"))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a.xlsx", "a.xlsx"),
        ("a.parquet", "cannot be read as Parquet"),
        ("table.parquet", "no column of images"),
        ("b-*.parquet", "data.train: no file matches"),
        ("b/c.parquet", "data.train: there is no"),
    ],
)
def test_bad_files_are_refused(tmp_path, name, message):
    for each in ("a.xlsx", "a.parquet"):
        (tmp_path / each).write_text("x,label\n1,0\n")
    pq.write_table(pa.table({"label": [0]}), tmp_path / "table.parquet")
    with pytest.raises(InputError, match=message):
        load(train=str(tmp_path / name))


def test_the_digest_follows_content_and_not_place(tmp_path):
    labels, images = [0, 1] * 5, noise(10)
    path = parquet(tmp_path / "a.parquet", labels)
    images[9, 7, 7, 2] ^= 1
    others = [
        load(train=parquet(tmp_path / "pixel.parquet", labels, map(png, images))),
        load(train=parquet(tmp_path / "labels.parquet", labels[::-1])),
        load(train=path, seed=1),
        load(train=path, test=path),
        load(train=path, augment=["flip"]),
        load(train=path, image={"mean": [0.5], "std": [0.5]}),
    ]
    data = load(train=path)
    assert data.digest == load(train=str(shutil.copy(path, tmp_path / "b.parquet"))).digest
    assert len({each.digest for each in (data, *others)}) == 7
    assert json.loads(json.dumps(others[-1].preprocessing))["mean"] == [0.5] * 3


@pytest.mark.parametrize("respelt", ["Café", "\uff43afé", "café.", "café\0"])
def test_labels_that_look_alike_do_not_become_two_classes(tmp_path, respelt):
    with pytest.raises(InputError, match="look alike"):
        load(train=parquet(tmp_path / "a.parquet", ["café", "tea", respelt]))
