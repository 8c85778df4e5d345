import json

import pytest
import torch
import torch.nn.functional as F

import automc
from tests.engine import toy
from tests.engine.runs import accuracy_of, call, outputs_of, summary_of


def test_a_pruned_model_at_a_lower_resolution_ships_with_its_own_input_and_loads_again(project):
    (project / "policy.json").write_text(json.dumps({"settings": {"resolution": 4}}))
    arguments = ["--policy", "policy.json", "--prune", "0.25", "train.epochs=0", "output=run"]
    call("apply", "toy.yaml", *arguments)
    summary, best, (inputs, labels) = summary_of(project / "run"), project / "run/best", toy.examples(400, 1)
    assert summary["best"]["macs"] < summary["baseline"]["macs"] / 4
    assert summary["best"]["score"] == pytest.approx(accuracy_of(best / "model.onnx", inputs, labels))

    small = automc.load(best, model=toy.Net())
    assert type(small) is toy.Net
    shipped = torch.from_numpy(outputs_of(best / "model.onnx", inputs))
    # Calling `forward` itself leaves out the hooks.
    for found in (small(inputs), small.forward(F.avg_pool2d(inputs, 2))):
        torch.testing.assert_close(found, shipped, atol=1e-4, rtol=1e-4)
