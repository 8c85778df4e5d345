"""One model's folder: `best/`, or one under `front/`."""

import os
import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PurePosixPath

from automc.core import GGUF, ONNX, Artifact, AutomcError, InputError, Manifest, ModelFile, Policy, from_json, to_json
from automc.store._atomic import replacing_folder, write_file
from automc.store._links import FileLinker

_WEIGHTS = "model.safetensors"
_POLICY = "policy.json"
_MANIFEST = "manifest.json"
_RESERVED_FILES = (ONNX, GGUF, _WEIGHTS, _POLICY, _MANIFEST)


def model_files(artifact: Artifact) -> dict[str, ModelFile]:
    """All but the policy and the manifest, by their names in the folder."""
    name = artifact.manifest.file
    return {name: artifact.file, _weights_beside(name): artifact.weights} | artifact.extras


def write_artifact(folder: Path, artifact: Artifact, linker: FileLinker) -> None:
    for name in artifact.extras:
        path = PurePosixPath(name)
        if path.is_absolute() or ".." in path.parts or not path.parts or path.parts[0] in _RESERVED_FILES:
            raise AutomcError(f"{name!r} cannot name a further file in a model's folder")
    manifest = replace(artifact.manifest, source=_relative_source(artifact.manifest.source, folder))
    with replacing_folder(folder) as scratch:
        for name, file in model_files(artifact).items():
            linker.write(file, scratch / name)
        write_file(scratch / _POLICY, to_json(artifact.policy, 2))
        write_file(scratch / _MANIFEST, to_json(manifest))


def read_artifact(folder: Path) -> Artifact:
    """The model files come by reference, so they last only as long as the folder."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a model's folder, such as runs/NAME/best.")
    model = GGUF if (folder / GGUF).exists() else ONNX
    required = list(dict.fromkeys([model, _weights_beside(model), _POLICY, _MANIFEST]))
    if missing := [name for name in required if not (folder / name).is_file()]:
        if (folder / "best").is_dir():
            raise InputError(f"{folder} is a run folder. Its best model is in {folder / 'best'}.")
        raise InputError(f"{folder} is not a whole model's folder: it lacks {', '.join(missing)}.")
    for name in (model, _weights_beside(model)):
        # One byte shows that it is readable, and not empty.
        read_file(folder / name, most=1)
    manifest = from_json(Manifest, read_file(folder / _MANIFEST), folder / _MANIFEST)
    files = {name: ModelFile(folder.absolute() / name) for name in file_names(folder)}
    return Artifact(
        file=files[model],
        weights=files[_weights_beside(model)],
        policy=from_json(Policy, read_file(folder / _POLICY), folder / _POLICY),
        manifest=replace(manifest, source=_absolute_source(manifest.source, folder)),
        extras={name: file for name, file in files.items() if name not in _RESERVED_FILES},
    )


def file_names(folder: Path) -> list[str]:
    """Every file in a model's folder, nested ones too."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def other_formats(names: Iterable[str]) -> list[str]:
    """The names of the files that hold the model in its runtime's own format."""
    return [name for name in names if re.fullmatch(r"model\.\w+", name) and name not in (ONNX, _WEIGHTS)]


def read_file(path: Path, most: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(most)
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is damaged: it is empty")
    return content


def _weights_beside(model: str) -> str:
    return GGUF if model == GGUF else _WEIGHTS


def _relative_source(source: str | None, folder: Path) -> str | None:
    """A manifest gets shipped, so a path in its source, as in `/nets.py:Net` or `hf:/bert`, is stored as relative."""
    if found := re.fullmatch(r"(\w+:|)(/.*)", source or ""):
        return found[1] + os.path.relpath(found[2], folder.resolve())
    return source


def _absolute_source(source: str | None, folder: Path) -> str | None:
    if found := re.fullmatch(r"(\w+:|)(\.\./.*)", source or ""):
        return found[1] + os.path.normpath(folder.resolve() / found[2])
    return source
