"""Recognises files and folders that are not tables or folders of classes, to say what they are and what to do."""

from collections.abc import Collection
from pathlib import Path

from automc.config import DataConfig
from automc.core import InputError
from automc.data.readers._folder import images_in, naming_unreadable_files, visible

IMAGE_FOLDERS = ("images", "image", "imgs", "img", "jpegimages")
MASK_FOLDERS = ("masks", "mask", "segmentationclass", "labels", "annotations")
VOC_LISTS = {"train": "train.txt", "validation": "val.txt", "test": "test.txt"}

_SPLIT_FOLDERS = {"train", "training", "val", "valid", "validation", "test", "testing"}
_PAIRED_FOLDERS = ({"input", "target"}, {"inputs", "targets"}, {"lr", "hr"})
_TABLES = (".parquet", ".csv", ".tsv", ".jsonl")
_FROM_PYTHON = "Read it in a function of your own, and name that in data.source"
_FILES = {
    (".yaml", ".yml"): "may be YOLO's data.yaml. For that, set `task: detection`",
    (".json",): "is JSON. COCO's needs `task: detection` and {annotations: FILE, images: FOLDER}; rows need .jsonl",
    (".xlsx", ".xls", ".ods"): "is a spreadsheet. Save it as CSV",
    (".zip", ".tar", ".tgz", ".gz", ".bz2", ".xz", ".7z", ".rar"): "is an archive. Unpack it",
    (".pt", ".pth", ".pkl", ".pickle"): f"is a pickle, which could run code when it is loaded. {_FROM_PYTHON}",
    (".arrow", ".feather"): "is an Arrow file. Save it as Parquet",
    (".h5", ".hdf5", ".mat", ".tfrecord", ".mdb"): f"is a container that automc does not read. {_FROM_PYTHON}",
    (".npy", ".npz"): "holds arrays, of which each split takes one file, and then every split must",
    (".jpg", ".jpeg", ".png"): "is one image. Name the folder that holds them all",
}


def unsupported_file(path: Path, key: str) -> InputError:
    for suffixes, advice in _FILES.items():
        if path.suffix.lower() in suffixes:
            return InputError(f"{key}: {path} {advice}")
    return InputError(
        f"{key}: {path} is in a format that is not supported. "
        "Use .parquet, .csv, .tsv, .jsonl or .npz files, a .txt of texts, a folder with a subfolder for each class, "
        "or data.source"
    )


def subfolder(root: Path, names: Collection[str]) -> Path | None:
    """The subfolder with the earliest of these names, in any letter case."""
    found = {entry.name.casefold(): Path(entry) for entry in visible(root) if entry.is_dir()}
    return next((found[name] for name in names if name in found), None)


def refuse_other_layouts(root: Path, key: str, config: DataConfig) -> None:
    """Raises InputError where a folder's subfolders are not classes. `data.classes` says that they are."""
    with naming_unreadable_files():
        layout = None if config.classes else _layout(root, config.unlabelled)
    if layout:
        raise InputError(f"{key}: {root} holds {layout}")


def _layout(root: Path, unlabelled: bool) -> str | None:
    entries = visible(root)
    folders = {entry.name.casefold() for entry in entries if entry.is_dir()}
    images, targets = subfolder(root, IMAGE_FOLDERS), subfolder(root, MASK_FOLDERS)
    if images and targets and any(images_in(targets)):
        return (
            f"{images.name}/ and {targets.name}/, which look like images and their masks, not classes. "
            "Set `task: segmentation`, or else list the classes in data.classes"
        )
    if not any(images_in(root)):
        suffixes = sorted({Path(entry.name).suffix for entry in entries}.intersection(_TABLES))
        return f"tables, not images. Name them with a pattern, such as {root}/*{suffixes[0]}" if suffixes else None
    if unlabelled:
        return None
    if images and targets:
        return f"{images.name}/ and {targets.name}/, which look like images and their boxes. Set `task: detection`"
    if len(folders) > 1 and folders <= _SPLIT_FOLDERS:
        return "a subfolder for each split. Name those in data.train, data.validation and data.test"
    if folders in _PAIRED_FOLDERS:
        return "pairs of images. Load those in data.source, for a task of your own: see examples/denoising"
    if images and len(folders) == 1:
        return (
            f"only {images.name}/, with no classes. Labels in a separate file are not read: "
            "put each image in a subfolder named after its class, use data.source, or set data.label=none"
        )
    return None
