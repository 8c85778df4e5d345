"""Files as MLflow's artifacts, and the best one as a logged model. No model is read into memory."""

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from importlib.metadata import PackageNotFoundError, packages_distributions, version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import BinaryIO

import mlflow.onnx
import onnx
from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository
from mlflow.types import Schema, TensorSpec

from automc.store import link_file

_MODEL_SUFFIXES = (".onnx", ".safetensors", ".tflite", ".gguf")
# Protobuf's wire types, and the bytes that those of a fixed size take.
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


def put_files(client: MlflowClient, location: str, files: Mapping[str, Path]) -> None:
    """Stores each file as the artifact of that name. In a local store, a model file is linked."""
    repository = get_artifact_repository(location, client.tracking_uri)
    for name, path in files.items():
        if isinstance(repository, LocalArtifactRepository):
            target = Path(repository.artifact_dir, name)
            if path.suffix in _MODEL_SUFFIXES:
                link_file(path, target)
                continue
            # A copy must not be written through an earlier link.
            target.unlink(missing_ok=True)
        repository.log_artifact(str(path), posixpath.dirname(name) or None)


def put_text(client: MlflowClient, location: str, name: str, text: str) -> None:
    """The client's `log_text` remembers where a run's artifacts were, even after the project has moved."""
    with TemporaryDirectory() as scratch:
        Path(scratch, name).write_text(text, encoding="utf-8", errors="replace")
        put_files(client, location, {name: Path(scratch, name)})


def log_model(client: MlflowClient, experiment_id: str, run_id: str, file: Path) -> LoggedModel:
    """Logs a file as an MLflow model.

    `mlflow.onnx.log_model` would do the same, but on a copy in memory and through MLflow's global state.
    """
    graph = _inputs_and_outputs(file)
    logged = client.create_logged_model(experiment_id, "model", run_id)
    description = Model(run_id=run_id, model_id=logged.model_id)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch, "model")
        # MLflow writes its own files around an empty model, whose place the real file then takes.
        mlflow.onnx.save_model(
            onnx.ModelProto(),
            folder,
            mlflow_model=description,
            signature=ModelSignature(_schema(graph.input), _schema(graph.output)),
            # Left to itself, MLflow would find these by loading the model in a new process.
            pip_requirements=[_requirement(module) for module in ("onnx", "onnxruntime")],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        description.model_size_bytes = file.stat().st_size
        description.save(folder / "MLmodel")
        put_files(client, logged.artifact_location, {path.name: path for path in folder.iterdir()} | {file.name: file})
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return logged


def _requirement(module: str) -> str:
    """The package that is installed for a module, which may have another name, such as onnxruntime-gpu."""
    try:
        return f"{module}=={version(module)}"
    except PackageNotFoundError:
        name = packages_distributions()[module][0]
        return f"{name}=={version(name)}"


def _schema(values: Iterable[onnx.ValueInfoProto]) -> Schema:
    specs = []
    for value in values:
        tensor = value.type.tensor_type
        shape = [axis.dim_value or -1 for axis in tensor.shape.dim]
        specs.append(TensorSpec(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape, value.name))
    return Schema(specs)


def _inputs_and_outputs(path: Path) -> onnx.GraphProto:
    """An ONNX file's graph without its nodes and weights, which are skipped on disk. `onnx.load` reads them all."""
    graph = onnx.GraphProto()
    wanted = {graph.INPUT_FIELD_NUMBER: graph.input, graph.OUTPUT_FIELD_NUMBER: graph.output}
    with path.open("rb") as file:
        for outer, graph_size in _fields(file, path.stat().st_size):
            if outer == onnx.ModelProto.GRAPH_FIELD_NUMBER:
                for number, size in _fields(file, graph_size):
                    if number in wanted:
                        wanted[number].add().ParseFromString(file.read(size))
    return graph


def _fields(file: BinaryIO, size: int) -> Iterator[tuple[int, int]]:
    """The number and size of each length-delimited field of a protobuf message, with the file at its content."""
    end = file.tell() + size
    while file.tell() < end:
        number, wire_type = divmod(_varint(file), 8)
        if wire_type == _LENGTH_DELIMITED:
            length = _varint(file)
            start = file.tell()
            yield number, length
            file.seek(start + length)
        elif wire_type == _VARINT:
            _varint(file)
        else:
            file.seek(_FIXED_SIZES[wire_type], os.SEEK_CUR)


def _varint(file: BinaryIO) -> int:
    value, shift = 0, 0
    while True:
        (byte,) = file.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
        shift += 7
