import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader

from automc.core import InputError
from tests.data.files import load, pixels

pytestmark = pytest.mark.filterwarnings("error")
RED = (200, 10, 30)


def painted(corners=(8, 4, 24, 12), size=(64, 32)):
    image = Image.new("RGB", size)
    image.paste(RED, corners)
    return image


def coco(folder, change=lambda document: None):
    for name in "ab":
        painted().save(folder / f"{name}.png")
    document = {
        "images": [{"id": 9, "file_name": "a.png", "width": 64, "height": 32}, {"id": 4, "file_name": "b.png"}],
        "categories": [{"id": 7, "name": "ant"}, {"id": 2, "name": "bee"}],
        "annotations": [
            {"id": 1, "image_id": 9, "category_id": 7, "bbox": [8, 4, 16, 8]},
            {"id": 5, "image_id": 9, "category_id": 2, "bbox": [0, 0, 64, 16], "iscrowd": 1},
        ],
    }
    change(document)
    (folder / "boxes.json").write_text(json.dumps(document))
    return {"annotations": str(folder / "boxes.json"), "images": str(folder)}


def voc(root, names=("wasp", "ant", "ant", "wasp"), xmax=24):
    for folder in ("Annotations", "JPEGImages", "ImageSets/Main"):
        (root / folder).mkdir(parents=True)
    for at, name in enumerate(names):
        painted().save(root / f"JPEGImages/{at}.png")
        (root / f"Annotations/{at}.xml").write_text(
            f"<annotation><filename>old.jpg</filename><object><name>{name}</name><difficult>{at % 2}</difficult>"
            "<part><name>leg</name><bndbox><xmin>1</xmin></bndbox></part>"
            f"<bndbox><xmin>8</xmin><ymin>4</ymin><xmax>{xmax}</xmax><ymax>12.0</ymax></bndbox></object></annotation>"
        )
    return str(root)


def read(files, **settings):
    return load(**{"train": files, "validation": files, "task": "detection"} | settings)


def test_coco_boxes_become_fractions_with_labels_and_flags(tmp_path):
    data = read(coco(tmp_path), image={"size": 16})
    assert (data.classes, data.preprocessing["resize"]) == (("bee", "ant"), "stretch")
    assert data.train.labels.dtype == np.float32
    assert data.train.labels.tolist() == [
        [[0.125, 0.125, 0.375, 0.375, 1, 0], [0, 0, 1, 0.5, 0, 1]],
        [[0, 0, 0, 0, -1, 0]] * 2,
    ]


def test_a_letterbox_is_centred_and_bgr_flips_the_channels(tmp_path):
    data = read(coco(tmp_path), image={"size": 64, "resize": "letterbox", "color": "bgr"})
    expected = np.pad(np.array(painted())[..., ::-1], ((16, 16), (0, 0), (0, 0)), constant_values=114)
    assert np.array_equal(pixels(data.train)[0], expected)
    assert (data.train.labels[0, 0, :4] * 64).tolist() == [8, 20, 24, 28]
    assert (data.preprocessing["color"], data.preprocessing["pad"]) == ("BGR", 114)


@pytest.mark.parametrize(
    ("settings", "labels", "classes"),
    [
        ({"outputs": 3}, [2, 1], ("__background__", "bee", "ant")),
        ({"outputs": 8}, [7, 2], ("__background__", "N/A", "bee", "N/A", "N/A", "N/A", "N/A", "ant")),
        ({"outputs": 4, "classes": [7, "fly", "bee"]}, [1, 3], ("__background__", "ant", "fly", "bee")),
        ({"outputs": 3, "classes": ["none", "ant", "bee"]}, [1, 2], ("none", "ant", "bee")),
        ({"classes": ["ant", "bee"]}, [0, 1], ("ant", "bee")),
    ],
)
def test_labels_are_the_models(tmp_path, settings, labels, classes):
    data = read(coco(tmp_path), **settings)
    assert (data.train.labels[0, :, 4].tolist(), data.classes) == (labels, classes)


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        ({"bbox": [8, 4, -1, 8]}, {}, "annotation 1: .* negative width"),
        ({"bbox": [8, 4, 1]}, {}, "annotation 1: a box must be four numbers"),
        ({"category_id": 3}, {}, "annotation 1: there is no category with the id 3"),
        ({"image_id": 3}, {}, "annotation 1: there is no image with the id 3"),
        ({"file_name": "c.png"}, {}, r"image 9: there is no file .*c\.png"),
        ({"width": 128}, {}, "image 9 declares 128×32 pixels, but the image is 64×32"),
        ({"id": 4}, {}, "two images have the id 4"),
        ({}, {"outputs": 5}, "2 categories .* data.classes"),
        ({}, {"classes": ["ant", "fly"]}, "image 9: the category 'bee' is not among"),
        ({}, {"outputs": 2, "classes": ["ant", "bee"]}, "0 is the background"),
        ({}, {"image": {"resize": "crop"}}, "stretch or letterbox"),
        ({}, {"task": "classification"}, "task: detection"),
    ],
)
def test_a_mistake_is_named(tmp_path, change, settings, message):
    files = coco(tmp_path, lambda document: [document[key][0].update(change) for key in ("images", "annotations")])
    with pytest.raises(InputError, match=message):
        read(files, **settings)


def test_voc_lists_choose_each_split(tmp_path):
    root = voc(tmp_path)
    with pytest.raises(InputError, match="the same images"):
        read(root)
    assert len(read(root, validation=None).train) == 3
    assert len(read({"annotations": f"{root}/Annotations", "images": f"{root}/JPEGImages"}).train) == 4
    for name, text in {"train": "0\r\n1\r\n", "val": "2", "other": "3\n\n"}.items():
        (tmp_path / f"ImageSets/Main/{name}.txt").write_text(text)
    data = read(root, test=f"{root}/ImageSets/Main/other.txt")
    assert data.classes == ("ant", "wasp")
    assert data.train.labels.tolist() == [[[0.125, 0.125, 0.375, 0.375, *rest]] for rest in ([1, 0], [0, 2])]
    assert (data.validation.labels[..., 4].tolist(), data.test.labels[..., 4].tolist()) == ([[0]], [[1]])
    with pytest.raises(InputError, match=r"test\.txt cannot be read"):
        read(root, test=root)


def test_empty_boxes_stay_and_plain_images_are_unlabelled(tmp_path):
    root = voc(tmp_path, xmax=8)
    data = read(root, train=f"{root}/JPEGImages", augment=["crop", "flip"])
    assert (data.validation.labels[..., 4] >= 0).all()
    assert "has 4, the first in" in data.warnings[0]
    assert data.train.batch(torch.arange(4), torch.Generator())[1].shape == (4, 0)


@pytest.mark.parametrize("blend", [False, True])
def test_boxes_follow_their_objects_through_crop_and_flip(blend):
    target = {"boxes": torch.tensor([[0, 0, 2, 2], [4, 2, 24, 12]]), "labels": torch.tensor([0, 1])}
    source = [(painted((4, 2, 24, 12)), target)] * 40
    split = load({"train": source, "validation": source}, task="detection", augment=["crop", "flip"]).train
    images, targets = (split.mixup if blend else split.batch)(torch.arange(40), torch.Generator().manual_seed(0))
    for image, boxes in zip(images, targets, strict=True):
        ys, xs = torch.where(image[0] > RED[0] / 255 / 2)
        found = boxes[boxes[:, 4] == 1][0, :4] * torch.tensor([64, 32, 64, 32])
        np.testing.assert_allclose(found, [xs.min(), ys.min(), xs.max() + 1, ys.max() + 1], atol=1e-4)
    assert (targets[:, 0, 4] >= 0).all()
    assert (targets[:, 1, 4] == -1).any() != blend


def test_python_images_of_any_kind_give_the_same_data():
    def data(convert, wrap=lambda pairs: pairs, label=1):
        pairs = [(convert(painted()), {"boxes": [[8, 4, 24, 12]], "labels": [label]}) for _ in range(5)]
        return load({"train": wrap(pairs)}, task="detection", outputs=3)

    def planes(image):
        return torch.tensor(np.array(image)).permute(2, 0, 1)

    expected = data(lambda image: image)
    assert expected.validation.labels.tolist() == [[[0.125, 0.125, 0.375, 0.375, 1, 0]]]
    assert data(planes).digest == expected.digest
    loaded = data(lambda image: planes(image) / 255, lambda pairs: DataLoader(pairs, 2, True, collate_fn=zip))
    assert loaded.digest == expected.digest
    with pytest.raises(InputError, match=r"row 0: .* 0 to 1"):
        data(lambda image: planes(image) / 128 - 1)
    with pytest.raises(InputError, match="row 0: a box has the label 3"):
        data(planes, label=3)


def test_real_coco_boxes_are_those_that_pycocotools_reads(shared):
    from pycocotools.coco import COCO

    root = shared / "data/coco_val128"
    files, truth = (
        {"annotations": f"{root}/annotations.json", "images": f"{root}/images"},
        COCO(root / "annotations.json"),
    )
    for boxes, image in zip(read(files, image={"size": 8}).train.labels, truth.imgs.values(), strict=True):
        expected = [[*each["bbox"], each["category_id"]] for each in truth.imgToAnns[image["id"]]]
        found = boxes[boxes[:, 4] >= 0, :5] * [*[image["width"], image["height"]] * 2, 1]
        found[:, 2:4] -= found[:, :2]
        np.testing.assert_allclose(found, np.reshape(expected, (-1, 5)), atol=1e-3)
