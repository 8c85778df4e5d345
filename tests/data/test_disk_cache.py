import pickle
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch

from automc.core import AutomcError, InputError
from automc.data import available_memory
from tests.data.files import load, noise, parquet, pixels, png, whole

pytestmark = pytest.mark.filterwarnings("error")


def table(path, rows, columns=50):
    frame = pd.DataFrame(np.random.default_rng(0).integers(999, size=(rows, columns)) / 4).add_prefix("x")
    frame = frame.assign(n=range(rows), label=np.arange(rows) % 3)
    if path.suffix == ".jsonl":
        frame.to_json(path, orient="records", lines=True)
    else:
        getattr(frame, f"to_{path.suffix[1:]}")(path, index=False)
    return frame


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_streamed_table_is_the_one_in_memory(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    frame = table(path, 2100)
    held, streamed = load(train=str(path)), load(train=str(path), memory="1kB")
    assert (held.disk_cache, streamed.disk_cache.size, streamed.memory) == (None, 2100 * 51 * 4, 1000)
    assert (streamed.digest, streamed.warnings, len(held.warnings)) == (held.digest, held.warnings, 1)
    inputs, targets = streamed.train.sample(1680)
    assert np.array_equal(np.c_[inputs.numpy(), targets.numpy()], frame.to_numpy()[inputs[:, -1].long()])


def test_a_mistake_in_a_later_chunk_is_named_with_its_line(tmp_path):
    table(tmp_path / "t.csv", 2100)
    with (tmp_path / "t.csv").open("a") as file:
        file.write("\n" + "1," * 50 + "oops,0\n")
    with pytest.raises(InputError, match="line 2103: the feature 'n' is 'oops'"):
        load(train=str(tmp_path / "t.csv"), memory="1kB")


def test_streamed_images_give_the_same_batches(tmp_path):
    files = {"train": parquet(tmp_path / "a.parquet", [0, 1] * 20), "test": parquet(tmp_path / "b.parquet", [0, 1])}
    held, streamed = (load(**files, augment=["crop", "flip"], memory=memory) for memory in (42 * 192, 42 * 192 - 1))
    assert (held.disk_cache, streamed.digest) == (None, held.digest)
    for name in ("train", "validation", "test"):
        assert getattr(streamed, name).arrays.disk_cache is streamed.disk_cache
        assert torch.equal(*(whole(getattr(data, name), torch.Generator().manual_seed(0)) for data in (held, streamed)))


@pytest.mark.parametrize("platform", sorted({sys.platform, "darwin"}))
def test_others_read_the_disk_cache_by_its_path_which_goes_with_its_owner(tmp_path, monkeypatch, platform):
    monkeypatch.setattr("automc.data.storage._disk_cache.sys", SimpleNamespace(platform=platform))
    path = parquet(tmp_path / "a.parquet", [0, 1] * 20)
    data = load(train=path, validation=path, memory="1kB")
    assert Path(data.disk_cache.path).is_relative_to("/proc") == (platform == "linux")
    program = "import sys; sys.stdout.buffer.write(open(sys.argv[1], 'rb').read())"
    read = subprocess.run([sys.executable, "-S", "-c", program, data.disk_cache.path], capture_output=True, check=True)
    assert read.stdout == noise(40).tobytes() * 2
    message = pickle.dumps(data)
    assert len(message) < 3000
    assert np.array_equal(pixels(pickle.loads(message).train), noise(40))
    copy = shutil.copyfile(data.disk_cache.path, tmp_path / "copy")
    del data
    moved = pickle.loads(message)
    with pytest.raises(AutomcError, match="decoded data"):
        whole(moved.validation)
    moved.disk_cache.path = str(copy)
    assert np.array_equal(pixels(moved.validation), noise(40))


def test_streamed_images_are_never_all_in_memory(tmp_path):
    for at, image in enumerate(noise(600)):
        (tmp_path / f"{at}.png").write_bytes(png(image))
    tracemalloc.start()
    try:
        data = load(train=str(tmp_path), label="none", image={"size": 300}, memory="1MB")
        assert tracemalloc.get_traced_memory()[1] < data.disk_cache.size * 0.6
    finally:
        tracemalloc.stop()


V1 = {"limit_in_bytes": 1000, "usage_in_bytes": 700, "stat": "total_active_file 20\ntotal_inactive_file 100\n"}
V2 = {"max": 1000, "current": 700, "stat": "anon 580\nactive_file 20\ninactive_file 100\n"}


@pytest.mark.parametrize(
    ("listing", "groups"),
    [
        ("0::/", {"": V2}),
        ("0::/job/step", {"job": V2, "job/step": V2 | {"max": "max"}}),
        ("4:memory:/docker/1f\n0::/", {"memory": V1}),
        ("4:memory:/job", {"memory": V1 | {"limit_in_bytes": 2**63}, "memory/job": V1}),
    ],
)
def test_memory_is_what_the_tightest_cgroup_has_left(tmp_path, listing, groups):
    assert available_memory(tmp_path) > 10**6
    files = {f"sys/fs/cgroup/{at}/memory.{name}": text for at, group in groups.items() for name, text in group.items()}
    for name, text in (files | {"proc/self/cgroup": listing}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert available_memory(tmp_path) == 1000 - 700 + 120
