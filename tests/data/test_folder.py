import numpy as np
import pytest
from PIL import Image

from automc.core import InputError
from tests.data.files import load, noise, pixels

pytestmark = pytest.mark.filterwarnings("error")


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def read(root, **image):
    return load(train=str(root), validation=str(root), image=image)


def test_every_kind_of_pixel_keeps_its_colour(tmp_path):
    palette = Image.new("P", (6, 6), 1)
    palette.putpalette([0, 0, 0, 100, 100, 100])
    deep = Image.fromarray(np.full((5, 7), 100 * 257, np.uint16))
    save(tmp_path / "a/palette.png", palette, transparency=bytes([0, 200]))
    save(tmp_path / "a/deep.png", deep)
    save(tmp_path / "a/deep.pgm", deep)
    save(tmp_path / "a/grey.BMP", Image.new("L", (9, 4), 100))
    save(tmp_path / "b/alpha.png", Image.new("RGBA", (4, 9), (100, 100, 100, 128)))
    save(tmp_path / "b/grey-alpha.png", Image.new("LA", (2, 2), (100, 128)))
    save(tmp_path / "b/nested/print.JPG", Image.new("RGB", (8, 8), (100, 100, 100)).convert("CMYK"))
    found = pixels(read(tmp_path, size=4).train)
    assert found.shape == (7, 4, 4, 3)
    assert np.abs(found.astype(int) - 100).max() <= 1


def test_classes_sort_as_text_and_stray_files_are_passed_over(tmp_path):
    for name in ("2/a.png", "10/a.png", "Z/a.png", ".cache/a.png", "__MACOSX/a.png"):
        save(tmp_path / name, Image.new("RGB", (4, 4)))
    for name in ("README.txt", "2/Thumbs.db", "2/._a.png"):
        (tmp_path / name).write_text("stray")
    data = read(tmp_path)
    assert (data.classes, data.train.targets.tolist()) == (("10", "2", "Z"), [0, 1, 2])


def test_exif_rotation_is_applied(tmp_path):
    stored, exif = noise(1)[0, :4], Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a/a.png", Image.fromarray(stored), exif=exif)
    assert np.array_equal(pixels(read(tmp_path).train)[0], np.rot90(stored, -1))


def test_crop_keeps_the_middle_and_stretch_keeps_all(tmp_path):
    stripes = np.repeat(np.uint8([[0, 100, 200]]), 8, axis=1).repeat(8, axis=0)
    save(tmp_path / "a/a.png", Image.fromarray(stripes))
    assert (pixels(read(tmp_path, size=8).train) == 100).all()
    assert pixels(read(tmp_path, size=8, resize="stretch").train)[0, 0, [0, 4, 7], 0].tolist() == [0, 100, 200]


@pytest.mark.parametrize(
    ("mode", "image", "channels"),
    [
        ("L", {}, 1),
        ("L", {"mean": [0.5] * 3, "std": [0.5] * 3}, 3),
        ("L", {"channels": 3}, 3),
        ("RGB", {}, 3),
        ("P", {}, 3),
        ("RGB", {"channels": 1}, 1),
    ],
)
def test_channels_follow_the_config_and_then_the_files(tmp_path, mode, image, channels):
    save(tmp_path / "a/a.png", Image.new("L", (4, 4)))
    save(tmp_path / "a/b.png", Image.new(mode, (4, 4)))
    assert pixels(read(tmp_path, **image).train).shape == (2, 4, 4, channels)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("loose.png", "loose.png has no class"),
        ("b/notes.txt", "b holds no images"),
        ("a/photo.heic", "photo.heic: this is not an image"),
    ],
)
def test_nothing_is_dropped_in_silence(tmp_path, name, message):
    save(tmp_path / "a/a.png", Image.new("RGB", (4, 4)))
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("text")
    with pytest.raises(InputError, match=message):
        read(tmp_path)
