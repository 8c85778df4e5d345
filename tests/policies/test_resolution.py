import pickle
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from automc.config import load_config
from automc.core import InputError, Scheme
from automc.models import forward
from automc.policies.methods import METHODS, MethodContext, with_settings
from automc.runtimes import Session, export_float, serialise
from automc.search_spaces import Edits
from automc.tasks import TASKS

method = METHODS["resolution"]


def pictures(count, size=(64, 64)):
    """Smooth, so that a smaller image shows the same."""
    coarse = torch.randn(count, 3, 2, 2, generator=torch.Generator().manual_seed(0))
    return F.interpolate(coarse, size, mode="bicubic")


def classifier():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 3)
    return nn.Sequential(*layers).eval()


class UNet(nn.Module):
    """Takes only sides that 8 divides."""

    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 3, 8, 1), nn.ConvTranspose2d(4, 3, 8, 8)

    def forward(self, x):
        y = x + self.up(self.down(x))
        return {"masks": y, "depth": y.mean(1), "kind": y.mean((2, 3))}


class Borders(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        return (self.conv(x)[:, :, 0] - self.conv(x)[:, :, -1]).mean(2)


def offered(model, size=(64, 64), costs=("latency_ms",), free_axes=False, **settings):
    config = load_config(settings)
    context = MethodContext(
        config,
        config.space,
        Scheme(),
        costs,
        None,
        set(),
        model.eval(),
        pictures(2, size),
        sample=lambda count: pictures(count, size),
        free_axes=free_axes,
        task=TASKS[config.task](),
    )
    return next(iter(method.choices(context)), None), context.left_out


def timm_vit():
    timm = pytest.importorskip("timm")
    return timm.models.VisionTransformer(64, 16, num_classes=3, embed_dim=16, depth=1, num_heads=2)


def torchvision_vit():
    from torchvision.models.vision_transformer import VisionTransformer

    model = VisionTransformer(64, 16, 1, 2, 16, 16, num_classes=3)
    nn.init.normal_(model.heads.head.weight)
    return model


def huggingface_vit(family="ViT"):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    config = getattr(transformers, f"{family}Config")(image_size=64, patch_size=16, **sizes)
    return getattr(transformers, f"{family}ForImageClassification")(config)


@pytest.mark.parametrize(
    ("settings", "inner"),
    [
        ({"resolution": 32}, lambda x: F.avg_pool2d(x, 2)),
        ({"resolution": 16, "crop": 50}, lambda x: F.avg_pool2d(x[:, :, 16:48, 24:72], 2)),
    ],
)
def test_the_model_and_its_file_take_the_original_input_and_shrink_it(settings, inner):
    model, images = classifier(), torch.randn(3, 3, 64, 96)
    small = pickle.loads(pickle.dumps(with_settings(model, settings)))
    assert type(small) is type(model)
    assert small.state_dict().keys() == model.state_dict().keys()
    torch.testing.assert_close(small(images), model(inner(images)))
    file = Session(serialise(export_float(small, images[:1])))
    torch.testing.assert_close(file.predict(images)[0], small(images), atol=1e-5, rtol=1e-4)


def test_a_size_beyond_the_crop_is_only_cut_out():
    model, images = classifier(), torch.randn(2, 3, 64, 64)
    small = with_settings(model, {"resolution": 56, "crop": 80})
    torch.testing.assert_close(small(images), model(images[:, :, 4:60, 4:60]))


def test_dense_outputs_come_back_at_their_size_in_the_model_and_in_its_file():
    torch.manual_seed(0)
    model, images = UNet().eval(), pictures(2, (64, 96))
    choice, _ = offered(model, (64, 96))
    assert (choice.options, choice.crop) == ((32, 40, 48, 56, 64), 100)
    small = with_settings(model, {"resolution": 40})
    found, wanted = forward(small, images), forward(model, images)
    assert [each.shape for each in found] == [each.shape for each in wanted]
    assert torch.corrcoef(torch.stack([found[0].flatten(), wanted[0].flatten()]))[0, 1] > 0.9
    file = Session(serialise(export_float(small, images[:1])))
    torch.testing.assert_close(file.predict(images), found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("build", [timm_vit, torchvision_vit, huggingface_vit, lambda: huggingface_vit("DeiT")])
def test_a_vision_transformer_gets_whole_patches_and_resampled_positions(build):
    model = build().eval()
    name = next(name for name, table in model.named_parameters() if "pos" in name)
    table = model.get_parameter(name)
    extra = table.shape[1] - 16
    # Each position holds its row in one channel, and its column in another.
    table.data[0, extra:, :2] = torch.cartesian_prod(torch.arange(4.0), torch.arange(4.0))
    given = deepcopy(model.state_dict())
    assert offered(model)[0].options == (32, 48, 64)
    torch.testing.assert_close(model.state_dict(), given)

    in_two_steps = with_settings(with_settings(model, {"resolution": 48}), {"resolution": 32})
    replayed = with_settings(model, {"resolution": 32})
    resampled = replayed.get_parameter(name)[0]
    torch.testing.assert_close(resampled[:extra], table[0, :extra])
    centres = torch.cartesian_prod(*[torch.tensor([0.5, 2.5])] * 2)
    torch.testing.assert_close(resampled[extra:, :2], centres, atol=0.1, rtol=0)
    replayed.load_state_dict(in_two_steps.state_dict())
    torch.testing.assert_close(forward(replayed, pictures(2)), forward(in_two_steps, pictures(2)))
    grown, replayed = (with_settings(each, {"resolution": 48}) for each in (in_two_steps, model))
    replayed.load_state_dict(grown.state_dict())
    torch.testing.assert_close(forward(replayed, pictures(2)), forward(grown, pictures(2)))
    with pytest.raises(InputError, match="patches of 16"):
        with_settings(model, {"resolution": 40})


def test_costs_follow_the_area_and_sensitivities_rise_as_the_image_shrinks():
    model = classifier()
    choice, _ = offered(model)
    assert choice.options == tuple(range(24, 65, 4))
    assert choice.factor("macs", {"resolution": 32}) == pytest.approx(0.25, abs=0.001)
    meter = SimpleNamespace(model=model, inputs=torch.randn(8, 3, 64, 64), task=TASKS["classification"]())
    measured = {(choice.name, side): method.measure(choice, side, meter) for _, _, side in method.probes([choice])}
    prices = list(method.sensitivities([choice], measured, meter)["resolution"].values())
    assert prices == sorted(set(prices), reverse=True)
    assert prices[-1] == 0


def test_only_a_classifier_that_can_do_without_the_borders_loses_them():
    class Centre(Borders):
        def forward(self, x):
            middle = slice(x.shape[2] // 2 - 8, x.shape[2] // 2 + 8)
            return self.conv(x)[:, :, middle, middle].flatten(1)

    choice, edits = offered(Centre())[0], Edits()
    choice.write(64, edits)
    assert edits.settings == {}
    choice.write(32, edits)
    assert edits.settings == {"resolution": 32, "crop": 80}
    assert offered(Borders())[0].crop == 100
    assert offered(Centre(), task="regression")[0].crop == 100
    assert offered(Centre(), space={"resolution": [32, 48]})[0].crop == 100


@pytest.mark.parametrize(
    ("model", "options", "reason"),
    [
        (nn.Sequential(nn.Conv2d(3, 1, 3, 8), nn.Flatten(), nn.Linear(64, 2)), {}, "fails"),
        (nn.Sequential(nn.Conv2d(3, 1, 1), nn.Flatten()), {}, "change their shape"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(4), nn.Conv2d(3, 2, 4), nn.Flatten()), {}, "no less work"),
        (nn.Conv2d(3, 5, 1), {"task": "detection"}, "boxes"),
        (classifier(), {"free_axes": True}, "more than one size"),
        (classifier(), {"data": {"image": {"size": {"choices": [64, 32]}}}}, "searched"),
    ],
)
def test_a_model_that_cannot_shrink_is_left_out_or_refused_with_the_reason(model, options, reason):
    choice, left_out = offered(model, **options)
    assert choice is None
    assert reason in left_out["resolution"]
    with pytest.raises(InputError, match=reason):
        offered(model, space={"resolution": [32]}, **options)


def test_it_is_not_offered_where_it_cannot_help():
    assert offered(classifier(), (32, 32))[0] is None
    assert offered(classifier(), costs=("size_bytes",))[0] is None
    assert offered(classifier(), space={"resolution": False})[0] is None
    assert offered(classifier(), (32, 32), space={"resolution": 24})[0].options == (24, 32)
    with pytest.raises(InputError, match="larger than the data's 64"):
        offered(classifier(), space={"resolution": [32, 96]})
