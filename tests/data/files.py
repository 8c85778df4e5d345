"""Writes small data sets in the forms that users bring."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from PIL import Image

from automc.config import DataConfig
from automc.data import BoxTargets, RawTargets, load_data
from automc.tasks import TASKS


def noise(count, side=8, seed=0):
    return np.random.default_rng(seed).integers(1, 256, (count, side, side, 3), dtype=np.uint8)


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def parquet(path, labels, images=None):
    images = map(png, noise(len(labels))) if images is None else images
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"image": pa.array([{"bytes": each} for each in images], kind), "label": labels}), path)
    return str(path)


def load(given=None, seed=0, task="classification", outputs=None, custom=None, **settings):
    target_format = RawTargets(custom) if custom else TASKS[task]().target_format
    if outputs:
        target_format = BoxTargets(outputs)
    return load_data(DataConfig(**settings), seed, target_format, given)


def whole(split, augment=None):
    return split.batch(torch.arange(len(split)), augment)[0]


def pixels(split, augment=None):
    """Undoes the default preprocessing."""
    return (whole(split, augment) * 255).round().byte().permute(0, 2, 3, 1).numpy()
