import numpy as np
import pytest
import torch

from automc.core import InputError
from tests.data.files import load, noise, pixels, whole

pytestmark = pytest.mark.filterwarnings("error")
X, Y = np.random.default_rng(0).normal(size=(6, 4)), np.array([0, 1, 2, 0, 1, 2])


def read(tmp_path, arrays, **settings):
    np.savez_compressed(tmp_path / "a.npz", **arrays)
    return load(**dict.fromkeys(("train", "validation"), str(tmp_path / "a.npz")) | settings)


@pytest.mark.parametrize(
    ("arrays", "settings"),
    [
        ({"X": X, "y": Y}, {}),
        ({"arr_0": X.astype(">f8"), "arr_1": Y.astype(float)[:, None]}, {}),
        ({"features": np.asfortranarray(X), "labels": np.array(["a", "b", "c"], "S")[Y], "ids": Y}, {}),
        ({"signal": X, "kind": Y.astype(np.uint8), "x": -X}, {"features": "signal", "label": "kind"}),
        ({"x_train": X, "y_train": Y, "val_x": X, "val_y": Y, "x_test": -X, "y_test": Y}, {}),
    ],
)
def test_an_archive_is_read_by_its_names(tmp_path, arrays, settings):
    data = read(tmp_path, arrays, **settings)
    for split in (data.train, data.validation):
        torch.testing.assert_close((whole(split), split.targets), (torch.tensor(X).float(), torch.tensor(Y)))


def test_two_npy_files_or_one_without_labels(tmp_path):
    np.save(tmp_path / "x.npy", X), np.save(tmp_path / "y.npy", X[:, :2])
    files = {"inputs": str(tmp_path / "x.npy"), "labels": str(tmp_path / "y.npy")}
    data = load(train=files["inputs"], validation=files, task="regression")
    assert not data.train.labelled
    torch.testing.assert_close(data.validation.targets, whole(data.train)[:, :2])
    assert len(load(train=files["inputs"], label="none").validation) == 1
    with pytest.raises(InputError, match="holds no labels"):
        load(train=files["inputs"])
    with pytest.raises(InputError, match="labels must be in a"):
        load(train=files | {"labels": "y.csv"})


def test_eight_bit_images_are_pictures_and_other_arrays_are_used_as_they_are(tmp_path):
    images = noise(6)
    for stored in (images, images.transpose(0, 3, 1, 2)):
        assert np.array_equal(pixels(read(tmp_path, {"x": stored, "y": Y}).train), images)
    assert whole(read(tmp_path, {"x": images[..., 0], "y": Y}, image={"size": 4}).train).shape == (6, 1, 4, 4)
    floats = images.transpose(0, 3, 1, 2).astype(np.float16)
    assert np.array_equal(whole(read(tmp_path, {"x": floats, "y": Y}).train), floats)
    ids, values = whole(read(tmp_path, {"a": X, "b": Y[:, None], "y": Y}, features=["b", "a"]).train)
    assert (ids.dtype, ids.shape, values.dtype) == (torch.int64, (6, 1), torch.float32)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "y": Y[:5]}, r"\(6, 4\), \(5,\)"),
        ({"a": X, "b": Y}, "holds a, b.*data.features"),
        ({"x": X, "y": np.array([{}] * 6)}, "never unpickled"),
        ({"x": X.astype(complex), "y": Y}, "real numbers"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y}, "only for train and test"),
    ],
)
def test_a_mistake_is_named(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, arrays)


@pytest.mark.parametrize("length", [0, 10, 200])
def test_a_damaged_file_is_named(tmp_path, length):
    np.save(tmp_path / "a.npy", X), np.savez(tmp_path / "a.npz", x=X)
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:length])
        with pytest.raises(InputError, match=f"{path.name} is damaged"):
            load(train=str(path), label="none")
