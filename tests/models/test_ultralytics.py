import os
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
import torch

from automc.config import ModelConfig
from automc.core import ExportSpec, InputError
from automc.models import adapter_of, build_model, forward, predict
from automc.runtimes import export_float, serialise
from automc.tasks import YoloDetection

pytestmark = pytest.mark.skipif(not find_spec("ultralytics"), reason="needs the ultralytics extra")


def checkpoint(path, architecture):
    """A small detector whose outputs depend on its input, saved as the library's trainer does."""
    from automc.models.ultralytics._library import DetectionModel

    torch.manual_seed(0)
    model = DetectionModel(architecture, nc=2, verbose=False)
    model.names = {0: "cat", 1: "it's a dog"}
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    model(torch.rand(4, 3, 64, 64))
    torch.save({"model": model.eval().half(), "train_args": {"imgsz": 64}}, path)
    return model.float(), ModelConfig(source=f"ultralytics:{path}")


@pytest.mark.parametrize("architecture", ["yolov8n.yaml", "yolov10n.yaml"])
def test_the_best_box_is_the_librarys_own(tmp_path, architecture):
    (original, config), images = checkpoint(tmp_path / "best.pt", architecture), torch.rand(1, 3, 64, 96)
    model = build_model(config)
    boxes, scores, _ = (each[0] for each in adapter_of(model).decoder(images)(*predict(model, images)))
    original.model[-1].xyxy = True
    own = original(images)[0][0]
    wanted = own[0, :4] if original.end2end else own[:4, own[4:].amax(0).argmax()]
    torch.testing.assert_close(boxes[scores.argmax()] * torch.tensor([96, 64] * 2), wanted, atol=0.05, rtol=0)


def test_the_file_predicts_through_the_library(tmp_path):
    model = build_model(checkpoint(tmp_path / "best.pt", "yolo11n.yaml")[1])
    graph = export_float(model, torch.zeros(1, 3, 64, 64), ExportSpec(adapter_of(model).free_batch))
    (tmp_path / "model.onnx").write_bytes(serialise(graph))
    from ultralytics import YOLO  # automc has imported it by now, without its side effects.

    photo = np.random.default_rng(0).integers(256, size=(90, 120, 3), dtype=np.uint8)
    found, wanted = (
        YOLO(tmp_path / name).predict(photo, conf=1e-5, max_det=1, rect=name.endswith(".onnx"), verbose=False)[0]
        for name in ("model.onnx", "best.pt")
    )
    assert found.names == {0: "cat", 1: "it's a dog"}
    assert len(found.boxes) == 1
    # Cells of an untrained network tie, so which box is the best differs.
    torch.testing.assert_close(found.boxes.conf, wanted.boxes.conf, atol=0, rtol=0.05)


def test_training_takes_the_librarys_own_loss_and_a_divergence_that_is_zero_for_the_original(tmp_path):
    from automc.models.ultralytics._library import DEFAULT_CFG

    (original, config), images = checkpoint(tmp_path / "best.pt", "yolov8n.yaml"), torch.rand(2, 3, 64, 64)
    task, nothing = YoloDetection("map"), [0, 0, 0, 0, -1, 0]
    targets = torch.tensor([[nothing, nothing], [[0.25, 0.125, 0.75, 0.5, 1, 0], nothing]])
    outputs, loss = task.training_step(build_model(config), images, targets, ())
    labels = {"batch_idx": torch.ones(1), "cls": torch.ones(1), "bboxes": torch.tensor([[0.5, 0.3125, 0.5, 0.375]])}
    original.args = DEFAULT_CFG
    torch.testing.assert_close(loss, original.loss({"img": images, **labels})[0].sum() / 2)
    assert task.divergence(outputs, outputs) == 0
    assert all(
        task.divergence(changed, outputs) > 0
        for changed in ([2 * outputs[0], outputs[1]], [outputs[0], outputs[1] + 1])
    )


def test_a_model_on_a_smaller_image_is_compared_with_the_original(tmp_path):
    model, task = build_model(checkpoint(tmp_path / "best.pt", "yolov8n.yaml")[1]), YoloDetection("map")
    images, smaller = torch.rand(1, 3, 64, 128), torch.rand(1, 3, 32, 64, requires_grad=True)
    task.setup(model, images)
    logits = forward(model, smaller)
    torch.testing.assert_close([adapter_of(model).grid(images).predictions(*logits)], predict(model, smaller))
    divergence = task.divergence(logits, forward(model, images))
    torch.testing.assert_close(divergence, task.divergence(predict(model, smaller), predict(model, images)))
    assert torch.autograd.grad(divergence, smaller)[0].any()


def test_other_files_and_models_are_refused(tmp_path):
    torch.save({"model": ModelConfig()}, tmp_path / "other.pt")
    with pytest.raises(InputError, match="is no ultralytics checkpoint"):
        build_model(ModelConfig(source=f"ultralytics:{tmp_path}/other.pt"))
    with pytest.raises(InputError, match="neither a file nor a model that ultralytics publishes"):
        build_model(ModelConfig(source="ultralytics:lost.pt"))
    with pytest.raises(InputError, match="architecture without weights"):
        build_model(ModelConfig(source="ultralytics:yolov8n.yaml"))


def test_a_worker_that_receives_a_model_stays_offline_and_leaves_the_home_folder_alone(tmp_path):
    torch.save(build_model(checkpoint(tmp_path / "best.pt", "yolov8n.yaml")[1]), tmp_path / "sent")
    (tmp_path / "home").mkdir()
    worker = """
import os, sys, torch
def refuse(event, args):
    if event in ("socket.getaddrinfo", "socket.connect"):
        os._exit(7)
sys.addaudithook(refuse)
torch.load(sys.argv[1], weights_only=False)
assert not any(name.startswith("YOLO_") for name in os.environ)
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("YOLO_", "XDG_"))}
    subprocess.run(
        [sys.executable, "-c", worker, tmp_path / "sent"],
        env=environment | {"HOME": str(tmp_path / "home")},
        check=True,
    )
    assert not list((tmp_path / "home").rglob("*.*"))
