"""The best file, as an MLflow model."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import mlflow.onnx
import onnx
from mlflow import MlflowClient
from mlflow.entities import LoggedModelOutput
from mlflow.models import Model, ModelSignature
from mlflow.types import Schema, TensorSpec


def log_model(client: MlflowClient, experiment_id: str, run_id: str, content: bytes) -> str:
    """Returns its URI. `mlflow.onnx.log_model` would do the same, but only through MLflow's global state."""
    model = onnx.load_model_from_string(content)
    logged = client.create_logged_model(experiment_id, "model", run_id)
    with TemporaryDirectory() as folder:
        mlflow.onnx.save_model(
            model,
            Path(folder, "model"),
            mlflow_model=Model(run_id=run_id, model_id=logged.model_id),
            signature=ModelSignature(_schema(model.graph.input), _schema(model.graph.output)),
            # Left to itself, MLflow would find these by loading the model in a new process.
            pip_requirements=[f"{name}=={version(name)}" for name in ("onnx", "onnxruntime")],
            onnx_execution_providers=["CPUExecutionProvider"],
            save_as_external_data=False,
        )
        client.log_model_artifacts(logged.model_id, str(Path(folder, "model")))
    client.finalize_logged_model(logged.model_id, "READY")
    client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, step=0)])
    return logged.model_uri


def _schema(values: Iterable[onnx.ValueInfoProto]) -> Schema:
    specs = []
    for value in values:
        tensor = value.type.tensor_type
        shape = [axis.dim_value or -1 for axis in tensor.shape.dim]
        specs.append(TensorSpec(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), shape, value.name))
    return Schema(specs)
