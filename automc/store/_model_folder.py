"""One model's folder: `best/`, or one under `front/`."""

from pathlib import Path

from automc.core import Artifact, InputError, Manifest, ModelFile, Policy, from_json, to_json
from automc.store._atomic import write_folder

FILES = ("model.onnx", "model.safetensors", "policy.json", "manifest.json")
TOKENIZER = "tokenizer.json"
TFLITE = "model.tflite"


def write_artifact(folder: Path, artifact: Artifact) -> None:
    contents = (
        artifact.onnx.read(),
        artifact.safetensors.read(),
        to_json(artifact.policy, 2),
        to_json(artifact.manifest),
    )
    beside = {name: file.read() for name, file in artifact.extras.items()}
    write_folder(folder, dict(zip(FILES, contents, strict=True)) | beside)


def read_artifact(folder: Path) -> Artifact:
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give a model's folder, such as runs/NAME/best.")
    if missing := [name for name in FILES if not (folder / name).is_file()]:
        if (folder / "best").is_dir():
            raise InputError(f"{folder} is a run folder. Its best model is in {folder / 'best'}.")
        raise InputError(f"{folder} is not a whole model's folder: it lacks {', '.join(missing)}.")
    onnx, safetensors, policy, manifest = (read_file(folder / name) for name in FILES)
    return Artifact(
        onnx=ModelFile(onnx),
        safetensors=ModelFile(safetensors),
        policy=from_json(Policy, policy, folder / "policy.json"),
        manifest=from_json(Manifest, manifest, folder / "manifest.json"),
        extras={name: ModelFile(read_file(folder / name)) for name in (TOKENIZER, TFLITE) if (folder / name).exists()},
    )


def read_file(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}") from None
    if not content:
        raise InputError(f"{path} is damaged: it is empty")
    return content
