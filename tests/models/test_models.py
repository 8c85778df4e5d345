import argparse
import re

import pytest
import safetensors.torch
import torch
from torch import nn

from automc.config import ModelConfig
from automc.core import InputError
from automc.models import build_model, load_weights, load_weights_file, save_weights, weights_digest
from automc.models._weights import _description

SOURCE = """
from torch import nn

def net(widths):
    width = widths.pop()
    return nn.Sequential(nn.Conv2d(3, width, 3), nn.BatchNorm2d(width))

def number(widths):
    return 1

instance = net([1])
"""


@pytest.fixture
def build(tmp_path):
    (tmp_path / "nets.py").write_text(SOURCE)

    def build(weights=None, name="net", **args):
        args = args or {"widths": [4]}
        return build_model(ModelConfig(source=f"{tmp_path}/nets.py:{name}", args=args, weights=weights))

    return build


def same(a, b):
    return all(map(torch.equal, a.state_dict().values(), b.state_dict().values()))


def tied():
    model = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 3))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "best": torch.tensor(9.0), "args": argparse.Namespace(lr=1)},
        lambda state: {"model": {f"module._orig_mod.{name}": value for name, value in state.items()}},
        lambda state: {name: value for name, value in state.items() if "num_batches" not in name},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_checkpoints_load(build, tmp_path, wrap, zipped):
    original = build()
    torch.save(wrap(original.state_dict()), tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    model = build(tmp_path / "w.pt")
    assert same(model, original)
    assert not any(module.training for module in model.modules())


def test_a_layer_that_is_really_called_module_keeps_its_name(tmp_path):
    original, model = (nn.ModuleDict({"module": nn.Linear(2, 2)}) for _ in range(2))
    torch.save(nn.DataParallel(original).state_dict(), tmp_path / "w.pt")
    load_weights_file(model, tmp_path / "w.pt")
    assert same(model, original)


def test_a_file_may_hold_a_tied_tensor_once(tmp_path):
    original, model = tied(), tied()
    safetensors.torch.save_model(original, tmp_path / "w.bin")
    load_weights_file(model, tmp_path / "w.bin")
    assert same(model, original)


def test_a_misfit_is_named(build, tmp_path):
    state = build(widths=[5]).state_dict()
    state["extra"] = state.pop("0.bias")
    torch.save(state, tmp_path / "w.pt")
    words = "1 missing (0.bias); 1 unexpected (extra); 5 of another shape (0.weight is [5, 3, 3, 3], not [4, 3, 3, 3]"
    with pytest.raises(InputError, match=re.escape(words)):
        build(tmp_path / "w.pt")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (nn.Linear(1, 1), r"(?s)pickled torch\.nn.*model\.source that returns the loaded model"),
        ([torch.zeros(1)], "holds a list"),
        ({"epoch": 3, "generator": {}}, "its keys are: epoch, generator"),
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"<!DOCTYPE html>", "neither a PyTorch nor a safetensors file"),
        (None, "No such file"),
    ],
)
def test_a_file_without_weights_is_explained(build, tmp_path, content, words):
    if isinstance(content, bytes):
        (tmp_path / "w.pt").write_bytes(content)
    elif content is not None:
        torch.save(content, tmp_path / "w.pt")
    with pytest.raises(InputError, match=words):
        build(tmp_path / "w.pt")


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_a_file_cut_anywhere_is_called_truncated(build, tmp_path, save):
    path = tmp_path / "w"
    save(build().state_dict(), path)
    whole = path.read_bytes()
    for length in range(1, len(whole), len(whole) // 15):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match="truncated"):
            build(path)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"name": "number"}, "not a torch.nn.Module"), ({"name": "instance"}, "name a class"), ({"depth": 3}, "'depth'")],
)
def test_a_bad_source_is_named(build, options, words):
    with pytest.raises(InputError, match=rf"^model\.source: .*{words}"):
        build(**options)


def test_a_constructor_cannot_change_the_config(build):
    widths = [4]
    build(widths=widths)
    assert widths == [4]


def test_tied_channels_last_weights_survive_saving_and_stay_as_they_were():
    original, model = tied().to(memory_format=torch.channels_last), tied()
    load_weights(model, save_weights(original))
    assert same(model, original)
    assert weights_digest(model) == weights_digest(original)
    assert original[0].weight is original[2].weight
    assert original[0].weight.is_contiguous(memory_format=torch.channels_last)


def test_loading_is_strict_and_a_failure_changes_nothing():
    model = tied()
    before = weights_digest(model)
    with pytest.raises(InputError, match="missing"):
        load_weights(model, save_weights(tied()[:2]))
    with pytest.raises(InputError, match="damaged"):
        load_weights(model, save_weights(tied())[:-1])
    assert weights_digest(model) == before


def test_the_digest_sees_every_tensor_and_the_architecture():
    model = tied().bfloat16()
    digests = [weights_digest(model)]
    for tensor in model.state_dict().values():
        tensor.view(-1)[-1] += 1
        digests.append(weights_digest(model))
    digests.append(weights_digest(model.append(nn.ReLU())))
    assert len(set(digests)) == len(digests)


def test_norms_are_described_alike_on_every_torch_so_that_a_run_resumes_after_an_upgrade():
    lines = _description(nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(2, bias=False), nn.GroupNorm(1, 2))).splitlines()
    assert lines[1:4] == [
        "  (0): BatchNorm1d(2, eps=1e-05, momentum=0.1, affine=True, bias=True, track_running_stats=True)",
        "  (1): LayerNorm((2,), eps=1e-05, elementwise_affine=True, bias=False)",
        "  (2): GroupNorm(1, 2, eps=1e-05, affine=True, bias=True)",
    ]
