"""From folders of masks to mIoU, against scikit-learn's Jaccard index."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.metrics import jaccard_score
from torch import nn

from automc.core import TASKS, InputError
from tests.data.files import load, pixels, whole

pytestmark = pytest.mark.filterwarnings("error")


def write(root, masks, mask_name="{}.png", mode=None):
    """Each image's pixels are its mask's values plus one."""
    for folder in ("images", "masks"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for at, mask in enumerate(masks):
        Image.fromarray(np.uint8(mask + 1)).save(root / f"images/{at}.png")
        image = Image.fromarray(np.uint8(mask))
        if mode == "P":
            image.putpalette(np.random.default_rng(0).integers(256, size=768, dtype=np.uint8).tobytes())
        image.convert(mode or "L").save(root / "masks" / mask_name.format(at))
    return str(root)


def read(root, **settings):
    return load(task="segmentation", **{"train": root, "validation": root} | settings)


def random_masks(values=(0, 1, 2, 255), shape=(6, 16, 24)):
    return np.random.default_rng(0).choice(values, shape)


@pytest.mark.parametrize(("channels", "stride"), [(4, 1), (4, 2), (1, 1)])
def test_miou_equals_scikit_learns_over_the_pixels_that_count(tmp_path, channels, stride):
    torch.manual_seed(0)
    masks = random_masks((0, 1, 2, 255) if channels > 1 else (0, 1, 255))
    split, task = read(write(tmp_path, masks)).validation, TASKS["segmentation"]()
    weights = torch.randn(channels, 1, 3, 3)

    def predict(images):
        return [F.conv2d(255 * images - 2, weights, stride=stride, padding=1)]

    score, statistics = task.evaluate(predict, split)
    logits = F.interpolate(predict(whole(split))[0], (16, 24), mode="bilinear")
    predicted = (logits.argmax(1) if channels > 1 else (logits[:, 0] > 0).long()).numpy()
    assert (
        0 < score == pytest.approx(100 * jaccard_score(masks[masks != 255], predicted[masks != 255], average="macro"))
    )
    assert [each.shape[1:] for each in statistics] == [(channels, 16, 16), (3, max(channels, 2))]


def test_the_loss_leaves_ignored_pixels_out_and_a_final_sigmoid_is_noticed():
    logits, masks = nn.Parameter(torch.randn(2, 1, 4, 4)), torch.randint(-1, 2, (2, 4, 4), dtype=torch.int8)
    expected = F.binary_cross_entropy_with_logits(logits[:, 0][masks >= 0], masks[masks >= 0].float()).item()
    for outputs in (logits * 1, logits.sigmoid()):
        task = TASKS["segmentation"]()
        task.adapt([outputs], masks)
        assert task.loss([outputs], masks).item() == pytest.approx(expected, rel=1e-4)
        assert task.loss([outputs], torch.full_like(masks, -1)) == 0


@pytest.mark.parametrize(
    ("name", "mode"), [("{}.png", "P"), ("{}_mask.png", "RGB"), ("{}.bmp", "L"), ("{}.png", "RGBA")]
)
def test_masks_as_tools_save_them(tmp_path, name, mode):
    masks = random_masks()
    write(tmp_path, masks, name, mode)
    data = read({"images": str(tmp_path / "images"), "masks": str(tmp_path / "masks")})
    assert np.array_equal(data.train.labels, np.where(masks == 255, -1, masks))


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}.tif", "{}_mask.tif"),
        ("images/ulm_{}_leftImg8bit.png", "masks/ulm_{}_gtFine_labelTrainIds.png"),
        ("images/{}.png", "masks/{}_L.png"),
    ],
)
def test_masks_are_paired_as_data_sets_name_them(tmp_path, image, mask):
    masks = random_masks((0, 1, 2))
    for at, values in enumerate(masks):
        for name, content in ((image, values + 1), (mask, values)):
            (tmp_path / name).parent.mkdir(exist_ok=True)
            Image.fromarray(np.uint8(content)).save(tmp_path / name.format(at))
    split = read(str(tmp_path)).train
    assert np.array_equal(split.labels, masks)
    assert np.array_equal(pixels(split)[..., 0], masks + 1)
    assert len(read(str(tmp_path), label="none").train) == len(masks)


@pytest.mark.parametrize(
    ("values", "settings", "labels"),
    [
        ((0, 255), {}, (0, 1)),
        ((0, 255), {"ignore_index": 255}, (0, -1)),
        ((0, 1, 7), {"ignore_index": 7}, (0, 1, -1)),
        ((0, 128, 255), {"classes": [255, 0, 128]}, (1, 2, 0)),
        ((0, 1, 2), {"classes": [1, 2], "ignore_index": 0}, (-1, 0, 1)),
        ((0, 1, 255), {"classes": ["road", "car"]}, (0, 1, -1)),
    ],
)
def test_each_value_gets_its_label(tmp_path, values, settings, labels):
    assert read(write(tmp_path, np.array([[values]])), **settings).train.labels.tolist() == [[list(labels)]]


def test_a_foreground_that_is_1_in_some_masks_and_255_in_others_draws_a_warning(tmp_path):
    assert "none holds both" in read(write(tmp_path, np.array([[[0, 1]], [[0, 255]]]))).warnings[0]
    assert not read(write(tmp_path, np.array([[[0, 1]], [[1, 255]]]))).warnings


def test_crop_and_flip_move_the_mask_with_the_image(tmp_path):
    split = read(write(tmp_path, random_masks((0, 1, 2), (40, 16, 24))), augment=["crop", "flip"]).train
    images, masks = split.batch(torch.arange(40), torch.Generator().manual_seed(0))
    # The border that a crop uncovers is 0 in the image, and ignored in the mask.
    assert torch.equal((255 * images[:, 0]).round() - 1, masks.float())
    assert (masks == -1).any()
    assert not torch.equal(masks, split.targets)


def test_a_letterboxed_mask_lies_where_its_image_does(tmp_path):
    mask = np.repeat([[0] * 8 + [2] * 8], 8, axis=0)
    data = read(write(tmp_path, [mask]), image={"size": [12, 8], "resize": "letterbox"})
    expected = np.pad(np.repeat([[0] * 4 + [2] * 4], 4, axis=0), ((4, 4), (0, 0)), constant_values=-1)
    assert np.array_equal(data.train.labels[0], expected)
    assert np.array_equal(pixels(data.train)[0, ..., 0] == 114, expected == -1)


def test_pascal_voc_follows_its_lists(tmp_path):
    masks = random_masks((0, 1, 2))
    write(tmp_path, masks)
    (tmp_path / "images").rename(tmp_path / "JPEGImages")
    (tmp_path / "masks").rename(tmp_path / "SegmentationClass")
    for folder in ("Annotations", "ImageSets/Segmentation"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ImageSets/Segmentation/train.txt").write_text("0\n1\n")
    (tmp_path / "ImageSets/Segmentation/val.txt").write_text("4\n")
    data = read(str(tmp_path))
    assert (data.train.labels.tolist(), data.validation.labels.tolist()) == (masks[:2].tolist(), masks[4:5].tolist())


def test_python_masks_and_arrays_equal_the_files(tmp_path):
    masks = random_masks()
    files = read(write(tmp_path, masks)).train
    images = np.uint8(masks + 1)
    np.savez(tmp_path / "a.npz", images=images, masks=masks)
    pictures = [(Image.fromarray(a), Image.fromarray(np.uint8(b))) for a, b in zip(images, masks, strict=True)]
    tensors = list(zip(whole(files), torch.tensor(np.where(masks == 255, -100, masks))[:, None], strict=True))
    others = [read(None, given={"train": each, "validation": each}) for each in (pictures, tensors)]
    for data in (*others, read(str(tmp_path / "a.npz"))):
        torch.testing.assert_close((whole(data.train), data.train.targets), (whole(files), files.targets))


def test_bad_masks_are_named_together(tmp_path):
    root = write(tmp_path, random_masks())
    with pytest.raises(InputError, match="values 2, which are not in"):
        read(root, classes=[0, 1])
    Image.new("RGB", (24, 16), (128, 0, 0)).save(tmp_path / "masks/0.png")
    Image.new("L", (8, 8)).save(tmp_path / "masks/1.png")
    Image.new("L", (24, 16)).save(tmp_path / "masks/2.png", "JPEG")
    with pytest.raises(InputError, match=r"0.png: the mask is in colour.*\n.*1.png: .*\(8, 8\).*\n.*2.png: JPEG"):
        read(root)
    (tmp_path / "masks/3.png").unlink()
    with pytest.raises(InputError, match="1 do not: '3'"):
        read(root)
    assert len(read(root, label="none").train) == 6
