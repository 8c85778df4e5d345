"""Every task's example, and a detector of each kind."""

import json
import runpy
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
from sklearn.metrics import jaccard_score
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, FrozenBatchNorm2d

import automc
from automc.config import load_config
from automc.core import UserObjects
from automc.engine.prepare._baseline import measure_baseline
from automc.engine.prepare._inputs import load_inputs
from automc.runtimes import LatencyTimer
from tests.engine.runs import AN_HOUR, call, outputs_of, rows_of, summary_of, trials_here, tried_here

EXAMPLES = Path(__file__).parents[2] / "examples"


def validation_of(name):
    return load_inputs(load_config(EXAMPLES / name / "config.yaml")).original.validation


@pytest.mark.parametrize(("name", "least"), [("multilabel", 90), ("regression", 85), ("embedding", 80)])
def test_an_example_learns_its_task_and_keeps_it_in_int8(project, name, least):
    call("apply", str(EXAMPLES / name / "config.yaml"), "--bits", "8", "train.epochs=0", AN_HOUR, "output=run")
    assert summary_of(project / "run")["best"]["score"] > least


def test_a_metric_that_is_better_when_lower_is_kept_low(project):
    class PixelError(automc.Task):
        metric, higher_is_better = "pixel error", False

        def loss(self, outputs, targets):
            return nn.functional.cross_entropy(outputs, targets)

        def score(self, outputs, targets):
            return (outputs.argmax(1) != targets).float().mean().item()

        def divergence(self, outputs, original):
            return nn.functional.kl_div(outputs.log_softmax(1), original.softmax(1), reduction="none").sum(1).mean()

    code = EXAMPLES / "segmentation/segment.py"
    settings = {"model": {"source": f"{code}:build"}, "data": {"source": f"{code}:load"}, "pretrain": {"epochs": 4}}
    settings |= {"goal": {"minimize": "macs", "max_drop": 0.01}, "train": {"batch_size": 16}}
    _, run = trials_here(load_config(settings, ["methods.prune=magnitude"]), UserObjects(task=PixelError))
    assert run(prune=0.9, epochs=2).trial.metrics.score < run(prune=0.9).trial.metrics.score

    settings |= {"search": {"time": "1h", "trials": 10, "parallel": 1}, "output": "run"}
    automc.search(settings | {"train": {"batch_size": 16, "epochs": 0}}, task=PixelError)
    summary, split = summary_of(project / "run"), validation_of("segmentation")
    images, masks = split.batch(torch.arange(len(split)))
    best, baseline = summary["best"], summary["baseline"]
    assert best["score"] == pytest.approx((outputs_of("run/best/model.onnx", images).argmax(1) != masks.numpy()).mean())
    assert (best["score"] <= baseline["score"] + 0.01, best["macs"] < baseline["macs"]) == (True, True)
    assert {row["origin"] for row in rows_of(project / "run")} == {"solver", "auto"}
    for row in rows_of(project / "run"):
        assert (row["met"] == "True") == (float(row["score"]) <= baseline["score"] + 0.01)
    scores = [entry["score"] for entry in summary["front"] if entry["trial"] != best["trial"]]
    assert (scores, summary["metric"]) == (sorted(scores, reverse=True), "pixel error")


def test_a_segmenter_is_trained_and_scored_by_miou(project):
    call("apply", str(EXAMPLES / "segmentation/config.yaml"), "--bits", "8", "train.epochs=0", AN_HOUR, "output=run")
    summary, split = summary_of(project / "run"), validation_of("segmentation")
    images, masks = split.batch(torch.arange(len(split)))
    session = onnxruntime.InferenceSession("run/best/model.onnx")
    predicted = session.run(["logits"], {"input": images.contiguous().numpy()})[0].argmax(1)
    expected = 100 * jaccard_score(masks.flatten(), predicted.flatten(), average="macro")
    assert 80 < summary["best"]["score"] == pytest.approx(expected, abs=0.01)


def test_without_labels_the_model_passes_once_over_validation_and_never_over_test():
    seen = []

    class Watched(nn.Sequential):
        def forward(self, rows):
            seen.extend(rows[:, 0].tolist())
            return super().forward(rows[:, 1:])

    torch.manual_seed(0)
    rows = torch.cat([torch.arange(900.0)[:, None], torch.randn(900, 8)], 1)
    data = dict(zip(("train", "validation", "test"), map(list, rows.split(300)), strict=True))
    config = load_config({"data": {"label": "none"}})
    inputs = load_inputs(config, UserObjects(Watched(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4)), data))
    measure_baseline(inputs, LatencyTimer(config.target))
    assert (np.median([seen.count(row) for row in range(300, 600)]), max(seen) < 600) == (1, True)


def test_a_denoiser_is_scored_on_patches_and_ships_for_frames(project):
    call("apply", str(EXAMPLES / "denoising/config.yaml"), "--bits", "8", "train.epochs=0", AN_HOUR, "output=run")
    summary, split = summary_of(project / "run"), validation_of("denoising")
    noisy, clean = split.batch(torch.arange(len(split)))
    errors = ((outputs_of("run/best/model.onnx", noisy).clip(0, 1) - clean.numpy()) ** 2).mean((1, 2, 3))
    assert 23 < summary["best"]["score"] == pytest.approx(np.mean(-10 * np.log10(errors)), abs=0.01)
    assert "input [1, 1, 90, 160]" in summary["timed"]
    assert summary["baseline"]["macs"] == 90 * 160 * 9 * (32 + 32 * 32 + 32)
    frame = torch.rand(1, 1, 90, 160)
    wanted = automc.load("run/best", trust_code=True)(frame).detach()
    assert np.abs(outputs_of("run/best/model.onnx", frame) - wanted.numpy()).mean() < 0.02


def test_a_teams_own_loaders_and_functions_train_and_judge_the_file(project):
    config = str(EXAMPLES / "own_loops/config.yaml")
    call("apply", config, "--prune", "0.9", "train.epochs=4", "target.shapes=[1, 50]", AN_HOUR, "output=run")
    summary, (row,) = summary_of(project / "run"), rows_of(project / "run")
    assert (row["fidelity"], summary["best"]["score"] > 95, "input [1, 50]" in summary["timed"]) == ("long", True, True)
    trial = json.loads((project / "run/trials.jsonl").read_text().splitlines()[-1])["trial"]
    assert (trial["examples"], len(trial["scores"])) == (800, 3)
    tokens = torch.arange(1, 20).repeat(2, 4)
    assert (outputs_of("run/best/model.onnx", tokens).argmax(2) == tokens.numpy() % 3).mean() > 0.9
    assert "only an axis that varies" in call("search", "toy.yaml", "target.shapes=[1,4,9,9]", expect=2).output
    assert "does not extend automc.Task" in call("search", "toy.yaml", "task=toy.py:Net", expect=2).output


def test_an_ssd_is_trained_pruned_and_shipped_with_its_nms(project):
    config, squares = EXAMPLES / "detection/config.yaml", runpy.run_path(EXAMPLES / "detection/squares.py")
    call("apply", str(config), "--prune", "0.25", "--bits", "8", "train.epochs=0", AN_HOUR, "output=run")
    summary = summary_of(project / "run")
    assert (summary["best"]["score"] > 80, "including decoding and NMS" in summary["timed"]) == (True, True)
    image, target = squares["square"]()
    session = onnxruntime.InferenceSession("run/best/model.onnx")
    boxes, labels = session.run(["boxes", "labels"], {"input": image[None].numpy()})
    (rebuilt,) = automc.load("run/best", model=squares["build"]())([image])
    assert labels[0, 0] == rebuilt["labels"][0] == target["labels"][0]
    np.testing.assert_allclose(boxes[0, 0], target["boxes"][0], atol=5)


def test_a_faster_rcnn_with_frozen_norms_is_pruned_and_fine_tuned():
    torch.manual_seed(0)
    layers = (
        Conv2dNormActivation(3, 16, stride=2, norm_layer=FrozenBatchNorm2d),
        Conv2dNormActivation(16, 8, stride=2),
    )
    backbone = nn.Sequential(*layers)
    backbone.out_channels = 8
    model = FasterRCNN(
        backbone,
        min_size=32,
        rpn_anchor_generator=AnchorGenerator(((12,),), ((1.0,),)),
        rpn_post_nms_top_n_test=10,
        box_head=TwoMLPHead(8 * 49, 32),
        box_predictor=FastRCNNPredictor(32, 3),
        box_detections_per_img=5,
        rpn_post_nms_top_n_train=20,
        rpn_pre_nms_top_n_train=64,
    )
    square = runpy.run_path(EXAMPLES / "detection/squares.py")["square"]
    data = {"train": [square() for _ in range(160)], "validation": [square() for _ in range(30)]}
    settings = {"task": "detection", "metric": "map50", "pretrain": {"epochs": 4}, "train": {"batch_size": 4}}
    settings["train"] |= {"optimizer": "adam", "lr": 0.004}
    baseline, trial = tried_here(load_config(settings), UserObjects(model, data), prune=0.25, epochs=1)
    assert (trial.policy.layers["backbone.0.0"].channels, trial.policy.layers["roi_heads.box_head.fc6"].channels) == (
        12,
        24,
    )
    assert trial.metrics.score > 0.8 * baseline.score > 25


class Cells(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 32, 1), nn.ReLU(), nn.Conv2d(32, 7, 1))


def decode(cells):
    cells = cells.flatten(2).transpose(1, 2)
    centres = torch.cartesian_prod(*[torch.arange(0.125, 1, 0.25)] * 2) + 0.1 * cells[..., :2].tanh()
    half = 0.1 * cells[..., 2:4].sigmoid()
    return torch.cat([centres - half, centres + half], 2), (9 * cells[..., 4]).sigmoid(), cells[..., 5:].argmax(2)


def test_a_detector_with_only_a_decoder_recovers_by_imitation(project):
    torch.manual_seed(0)
    images = nn.functional.interpolate(torch.rand(300, 3, 4, 4), scale_factor=8)
    data = {"train": [(image, {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0).long()}) for image in images]}
    settings = {"task": "detection", "model": {"decode": f"{__file__}:decode"}, "data": {"label": "none"}}
    model, config = (
        Cells(),
        load_config(settings | {"methods": {"prune": "magnitude"}, "train": {"batch_size": 16, "lr": 0.02}}),
    )
    (baseline, repaired), (_, trained) = (
        tried_here(config, UserObjects(model, data), 0.8, epochs) for epochs in (0, 20)
    )
    assert baseline.score > 99
    assert trained.divergence < 0.9 * repaired.divergence
    with pytest.raises(automc.InputError, match=r"methods\.distill"):
        automc.search(settings | {"methods": {"distill": False}}, model=model, data=data)
