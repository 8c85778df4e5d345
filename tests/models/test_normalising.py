import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune

from automc.core import Normalisation, PlainLayer
from automc.models import (
    copy_of,
    is_transformer,
    load_weights,
    make_callable,
    normalise,
    replay_normalisation,
    save_weights,
)
from automc.models.normalising._attention import Attention


def normalised(model, example, keep_trainable=False):
    return normalise(make_callable(copy_of(model)), example, replace_layers=True, keep_trainable=keep_trainable)


def assert_made_plain(build, example, tolerance=1e-5):
    """The result equals the original, and so does a replay on a new instance that is given the result's weights."""
    torch.manual_seed(0)
    original = build().eval()
    wanted, names = original(example), list(original.state_dict())
    result = normalised(original, example)
    rebuilt = replay_normalisation(copy_of(build().eval()), result.normalisation)
    load_weights(rebuilt, save_weights(result.model))
    for model in (original, result.model, rebuilt):
        torch.testing.assert_close(model(example), wanted, atol=tolerance, rtol=tolerance)
    assert list(original.state_dict()) == names
    assert not result.warnings
    return result


def around(layer, width):
    return nn.Sequential(layer, nn.ReLU(), nn.Flatten(), nn.Linear(width, 2))


class Symmetric(nn.Module):
    def forward(self, weight):
        return weight + weight.T


def old_weight_norm(layer):
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(layer)


@pytest.mark.parametrize(
    "wrap",
    [
        old_weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.orthogonal,
        lambda layer: parametrize.register_parametrization(layer, "weight", Symmetric()),
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_computed_weights_become_parameters(wrap):
    result = assert_made_plain(lambda: around(wrap(nn.Linear(6, 6)), 6), torch.randn(3, 6))
    assert list(pickle.loads(pickle.dumps(result.model))[0].state_dict()) in (["weight", "bias"], ["bias", "weight"])
    assert type(result.model[0]) is nn.Linear


def compiled_in_place(layer):
    layer.compile(backend="eager")
    return layer


@pytest.mark.parametrize(
    "wrap", [nn.DataParallel, lambda layer: torch.compile(layer, backend="eager"), compiled_in_place]
)
def test_wrappers_are_removed_at_any_depth(wrap):
    layer, inputs = nn.Linear(6, 6), torch.randn(3, 6)
    wanted = layer(inputs)
    model = make_callable(copy_of(wrap(nn.Sequential(wrap(layer))))).model
    assert list(model.state_dict()) == ["0.weight", "0.bias"]
    assert torch.equal(pickle.loads(pickle.dumps(model))(inputs), wanted)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_precisions_become_float32(dtype):
    original = nn.Linear(6, 6).to(dtype)
    original.table = torch.ones(2, dtype=dtype)
    model = make_callable(copy_of(original)).model
    assert {model.weight.dtype, model.table.dtype} == {torch.float32}
    assert torch.equal(model.weight.to(dtype), original.weight)


class Adapted(nn.Module):
    def __init__(self, base, down, up, after=None):
        super().__init__()
        self.base, self.down, self.up, self.dropout = base, down, up, nn.Dropout(0.1)
        self.after = after or nn.Identity()

    def forward(self, x):
        return self.after(self.base(x) + 0.5 * self.up(self.down(self.dropout(x))))


def adapted(after=None):
    return Adapted(nn.Linear(6, 5), nn.Linear(6, 2, bias=False), nn.Linear(2, 5, bias=False), after)


class AdaptedSubclass(nn.Linear):
    def __init__(self):
        super().__init__(6, 5)
        self.a, self.b = nn.Parameter(torch.randn(2, 6)), nn.Parameter(torch.randn(5, 2))

    def forward(self, x):
        return super().forward(x) + x @ self.a.T @ self.b.T


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, (self.weight - self.weight.mean()) / self.weight.std(), self.bias)


class Transposed(nn.Module):
    """As GPT-2's Conv1D. It is square, so that only its outputs tell which way round the weight is."""

    def __init__(self):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.randn(6, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return torch.addmm(self.bias, x.view(-1, 6), self.weight).view(x.shape)


@pytest.mark.parametrize(("build", "width"), [(adapted, 5), (AdaptedSubclass, 5), (Transposed, 6)])
def test_an_affine_module_becomes_a_linear_layer(build, width):
    result = assert_made_plain(lambda: around(build(), 4 * width), torch.randn(3, 4, 6))
    assert type(result.model[0]) is nn.Linear


@pytest.mark.parametrize("seed", range(12))
def test_a_convolution_of_any_geometry_is_recovered(seed):
    draw = random.Random(seed)
    sizes = {key: (draw.randint(1, 3), draw.randint(1, 3)) for key in ("kernel_size", "stride", "dilation")}
    geometry = sizes | {"padding": (draw.randint(0, 4), draw.randint(0, 2)), "groups": draw.choice([1, 2])}

    def build():
        if seed % 3 == 0:
            return nn.Sequential(Standardised(4, 6, **geometry))
        up = nn.Conv2d(2, 6, 1, groups=geometry["groups"])
        return nn.Sequential(Adapted(nn.Conv2d(4, 6, **geometry), nn.Conv2d(4, 2, **geometry), up))

    assert type(assert_made_plain(build, torch.randn(2, 4, 9, 11)).model[0]) is nn.Conv2d


class Serial(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(*layers)

    def forward(self, x):
        return self.layers(x)


class PadsItself(nn.Conv1d):
    def forward(self, x):
        return super().forward(F.pad(x, (x.shape[2] % 2, 1)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: adapted(nn.Hardtanh(-1e6, 1e6)),
        lambda: Serial(nn.Linear(6, 2), nn.Linear(2, 6)),
        lambda: Serial(nn.Dropout(), nn.Linear(6, 6)),
        lambda: Serial(nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4)),
        lambda: PadsItself(4, 4, 3),
    ],
)
def test_what_is_not_affine_or_is_plain_already_stays(build):
    assert assert_made_plain(lambda: nn.Sequential(build()), torch.randn(3, 4, 6)).normalisation == Normalisation()


def test_a_module_whose_parts_are_used_elsewhere_stays_with_a_warning():
    class Peeking(nn.Sequential):
        def forward(self, x):
            return self[0](x) + self[0].base.bias

    original, inputs = Peeking(adapted()).eval(), torch.randn(3, 6)
    result = normalised(original, inputs)
    assert result.normalisation == Normalisation()
    assert "`0`" in result.warnings[0]
    assert torch.equal(result.model(inputs), original(inputs))


def test_a_model_that_is_yet_to_be_trained_keeps_what_shapes_its_training():
    model = nn.Sequential(Transposed(), adapted()).eval()
    assert list(normalised(model, torch.randn(3, 6), keep_trainable=True).normalisation.layers) == ["0"]


def test_a_manifest_cannot_ask_for_a_layer_that_was_never_there():
    with pytest.raises(RuntimeError, match="not a layer of the shape"):
        replay_normalisation(nn.Sequential(adapted()), Normalisation(layers={"0": PlainLayer((10**6, 10**6), True)}))


def test_pefts_adapters_are_merged():
    import peft

    config = peft.LoraConfig(r=2, target_modules=["0"], init_lora_weights=False, use_dora=True, modules_to_save=["3"])
    result = assert_made_plain(lambda: peft.get_peft_model(around(nn.Linear(6, 6), 6), config), torch.randn(3, 6))
    assert [type(module) for module in result.model] == [nn.Linear, nn.ReLU, nn.Flatten, nn.Linear]


@pytest.mark.parametrize("seed", range(24))
def test_attention_equals_torchs_for_any_arguments(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    first, width, batch = draw.random() < 0.5, draw.choice([8, 6]), draw.choice([(), (3,), (3,)])
    original = nn.MultiheadAttention(8, 2, bias=draw.random() < 0.7, kdim=width, vdim=width, batch_first=first).eval()
    for parameter in original.parameters():
        nn.init.normal_(parameter, std=0.5)
    query, key = (
        torch.randn(*((*batch, length) if first else (length, *batch)), size) for length, size in ((4, 8), (5, width))
    )
    as_mask = draw.choice([lambda scores: scores < scores[..., :1], lambda scores: scores])
    per_head = (2 * (batch or (1,))[0],)
    options = {
        "key_padding_mask": draw.choice([None, as_mask(torch.randn(*batch, 5))]),
        "attn_mask": draw.choice([None, as_mask(torch.randn(4, 5)), as_mask(torch.randn(*per_head, 4, 5))]),
        "need_weights": draw.random() < 0.5,
        "average_attn_weights": draw.random() < 0.5,
    }
    torch.testing.assert_close(Attention(original)(query, key, key, **options), original(query, key, key, **options))


def test_torchs_encoder_and_decoder_get_linear_layers():
    class Translator(nn.Transformer):
        def forward(self, x):
            padding = torch.arange(5) > torch.tensor([[4], [2], [3]])
            causal = self.generate_square_subsequent_mask(5)
            return super().forward(x, x, tgt_mask=causal, src_key_padding_mask=padding)

    result = assert_made_plain(lambda: Translator(8, 2, 2, 1, 16, batch_first=True), torch.randn(3, 5, 8))
    assert not any(isinstance(module, nn.MultiheadAttention) for module in result.model.modules())


def test_a_norm_of_a_librarys_own_marks_a_transformer():
    class T5LayerNorm(nn.Module): ...

    class Qwen2RMSNorm(nn.Module): ...

    assert all(is_transformer(nn.Sequential(norm)) for norm in (T5LayerNorm(), Qwen2RMSNorm(), nn.LayerNorm(2)))
    assert not is_transformer(nn.Sequential(nn.BatchNorm2d(2), nn.GroupNorm(1, 2)))
