import numpy as np
import pytest
from PIL import Image

from automc.config import DataConfig
from automc.core import InputError
from automc.data import BoxTargets, load_data
from tests.data.files import load

pytestmark = pytest.mark.filterwarnings("error")
ROWS = {"train": "1 0.25 0.5 0.25 0.5\n", "val": "\n2.0 0.1 0.2 0.5 0.1 0.3 0.6\r\n0 0.5 0.5 1 1"}


def write(root, layout="{kind}/{split}", rows=ROWS):
    """Each split has an image with boxes, and one without a file of labels."""
    for split, text in rows.items():
        images, labels = (root / layout.format(kind=kind, split=split) for kind in ("images", "labels"))
        images.mkdir(parents=True), labels.mkdir(parents=True, exist_ok=True)
        for name in ("a.b.png", "empty.png"):
            Image.new("RGB", (64, 32)).save(images / name)
        (labels / "a.b.txt").write_text(text)


def assert_read(data, names):
    np.testing.assert_allclose(data.train.labels[:, 0], [[0.125, 0.25, 0.375, 0.75, 1, 0], [0, 0, 0, 0, -1, 0]])
    np.testing.assert_allclose(data.validation.labels[0], [[0.1, 0.1, 0.5, 0.6, 2, 0], [0, 0, 1, 1, 0, 0]], 1e-6)
    assert data.classes == names


@pytest.mark.parametrize(
    ("layout", "text"),
    [
        ("set/{kind}/{split}", "path: set\ntrain: images/train\nval: [images/val]\ntest:\nnames: {0: c, 1: no, 2: a}"),
        ("{split}/{kind}", "train: ../train/images\nval: ../val/images\ntest: ../absent\nnames: [c, 'no', a]"),
        ("{kind}/{split}", "train: train.txt\nval: images/val\ntest: images/val\nnames: [c, 'no', a]"),
    ],
)
def test_a_data_yaml_gives_every_split(tmp_path, layout, text):
    write(tmp_path, layout)
    (tmp_path / "train.txt").write_text("./images/train/a.b.png\ndata\\images\\train\\empty.png\n")
    (tmp_path / "data.yaml").write_text(text)
    data = load(task="detection", train=str(tmp_path / "data.yaml"))
    assert_read(data, ("c", "no", "a"))
    assert (data.default_split, data.test) == (False, None)


@pytest.mark.parametrize("classes", [None, ("c", "b", "a")])
@pytest.mark.parametrize(
    ("layout", "path"),
    [("{kind}/{split}", "images/{}"), ("{split}/{kind}", "{}"), ("{split}", "{}"), ("{kind}-{split}", None)],
)
def test_folders_of_labels_need_no_yaml(tmp_path, layout, path, classes):
    write(tmp_path, layout)

    def files(split):
        if path:
            return str(tmp_path / path.format(split))
        return {kind: str(tmp_path / f"{kind}-{split}") for kind in ("images", "labels")}

    assert_read(
        load(task="detection", train=files("train"), validation=files("val"), classes=classes), classes or tuple("012")
    )


def test_labels_follow_the_model_and_boxes_follow_a_letterbox(tmp_path):
    write(tmp_path)
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [c, b, a]")
    config = DataConfig(train=str(tmp_path / "data.yaml"))
    data = load_data(config, 0, BoxTargets(model_classes=tuple("zabc")), None, {"size": 32, "resize": "letterbox"})
    assert data.train.labels[0, 0].tolist() == [0.125, 0.375, 0.375, 0.625, 2, 0]
    assert load_data(config, 0, BoxTargets(4)).validation.labels[0, :, 4].tolist() == [3, 1]


def test_only_classes_with_boxes_need_the_models_names_and_other_names_draw_a_warning(tmp_path):
    write(tmp_path, rows={"train": "1 0.5 0.5 1 1", "val": "2 0.5 0.5 1 1"})
    (tmp_path / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [pets, cat, dog]")
    config = DataConfig(train=str(tmp_path / "data.yaml"))
    data = load_data(config, 0, BoxTargets(model_classes=("cat", "dog")))
    assert (data.train.labels[0, 0, 4], data.validation.labels[0, 0, 4], data.warnings) == (0, 1, ())
    (warning,) = load_data(config, 0, BoxTargets(model_classes=("Pets", "dog", "kitten"))).warnings
    assert "'cat' is taken for 'dog'" in warning


def test_a_listed_image_that_is_missing_is_named(tmp_path):
    (tmp_path / "train.txt").write_text("\n/content/images/a.png")
    with pytest.raises(InputError, match=r"train.txt, line 2: there is no file /content/images/a.png"):
        load(task="detection", train=str(tmp_path / "train.txt"))


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("0 16 16 8 8", "fractions"),
        ("0 nan 0.5 0.1 0.1", "fractions"),
        ("2 0.5 0.5 0.1 0.1", "from 0 to 1, not 2"),
        ("cat 0.5 0.5 0.1 0.1", "expected numbers"),
        ("0 0,5 0,5 0,1 0,1", "expected numbers"),
        ("0 0.5 0.5 0.1 0.1 0.9", "not 6 values"),
    ],
)
def test_a_bad_row_is_named_with_its_line(tmp_path, row, message):
    write(tmp_path, rows={"train": f"0 0.5 0.5 1 1\n{row}"})
    (tmp_path / "data.yaml").write_text("train: images/train\nnames: [a, b]")
    with pytest.raises(InputError, match=f"a.b.txt, line 2: .*{message}"):
        load(task="detection", train=str(tmp_path / "data.yaml"))
