"""Which kinds of model can be pruned, what is said of the rest, and what finding out costs."""

import numpy as np
import pytest
import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch import nn

from automc.core import Structure, from_json, to_json
from automc.graph import analyse, apply_plan, count_macs, find_layers_only
from automc.models import forward, make_callable, normalise
from tests import nets
from tests.graph.test_structure import assert_pruning_equals_masking
from tests.nets import built, images, unit


class Composed(nn.Module):
    """Some modules, and a function of itself and its input."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            setattr(self, name, module)
        self.eval()

    def forward(self, x):
        return self.function(self, x)


def tokens(count=2):
    return torch.randint(1, 20, (count, 6), generator=torch.Generator().manual_seed(0))


def deep(blocks):
    return built(lambda: nn.Sequential(unit(3, 4), *[nets.Residual(4, 4) for _ in range(blocks)], nn.Conv2d(4, 2, 1)))


@pytest.mark.parametrize(
    ("kind", "layer", "width", "unit"),
    [
        (nets.Glu, "stem.0", 16, 2),
        (nets.SubPixel, "stem.0", 8, 4),
        (nets.SubPixel, "tail.0", 8, 1),
        (nets.Upsampled, "up", 8, 1),
        (nets.Siamese, "tower.0.0", 16, 1),
        (nets.GroupedQueries, "attention.query", 4, 8),
        (lambda: nets.GroupedQueries(repeat=False), "attention.query", 4, 8),
    ],
)
def test_gates_sub_pixels_transposed_layers_towers_and_grouped_heads_are_pruned(kind, layer, width, unit):
    structure, *_ = assert_pruning_equals_masking(built(kind), images(4), seed=0)
    assert (structure.groups[layer].width, structure.groups[layer].unit) == (width, unit)


def test_a_transposed_convolutions_macs_are_predicted():
    structure, pruned, widths = assert_pruning_equals_masking(built(nets.Upsampled), images(4), seed=0)
    assert count_macs(pruned, images(2)) == sum(structure.layers[name].macs(*each) for name, each in widths.items())


def test_attention_with_rotary_positions_is_a_block():
    assert list(analyse(built(nets.GroupedQueries), images(2)).blocks) == ["attention"]


def text_model(kind, **settings):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "pad_token_id": 0}
    sizes["hidden_dim" if kind == "distilbert" else "intermediate_size"] = 24
    config = transformers.AutoConfig.for_model(kind, **sizes, **settings)
    return transformers.AutoModelForSequenceClassification.from_config(config).eval(), {"input_ids": tokens()}


def vit():
    return timm.models.VisionTransformer(8, 4, num_classes=3, embed_dim=16, depth=2, num_heads=4).eval(), images(2)


def torchvision_vit():
    model = torchvision.models.VisionTransformer(8, 4, 2, 4, 16, 32, num_classes=3).eval()
    return normalise(make_callable(model), images(2), True, False).model, images(2)


@pytest.mark.parametrize(
    ("build", "table"),
    [
        (vit, "cls_token"),
        (torchvision_vit, "encoder.pos_embedding"),
        (lambda: text_model("bert"), "bert.embeddings.position_embeddings.weight"),
        (lambda: text_model("distilbert"), "distilbert.embeddings.word_embeddings.weight"),
    ],
)
def test_a_transformers_width_is_a_group_and_its_hidden_states_outlive_all_blocks(build, table):
    model, example = build()
    structure = analyse(model, example)
    (group,) = [group for group in structure.groups.values() if group.normalised]
    plan = structure.plan({group.name: np.array([0, 5])}, structure.blocks)
    pruned = apply_plan(model, plan)
    assert pruned.get_parameter(table).shape[-1] == 14
    assert len(structure.layer_norms) == 5
    _, *hidden = forward(pruned, example, structure.features)
    assert [each.shape[-1] for each in hidden] == [14, 14]
    assert {(each.axis, each.kept(plan)) for each in structure.features.values()} == {(-1, (1, 2, 3, 4, *range(6, 16)))}


@pytest.mark.parametrize(
    ("kind", "settings", "last_layer"),
    [
        ("mpnet", {}, "attn.o"),
        (
            "deberta-v2",
            {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "norm_rel_ebd": "layer_norm"},
            "dense",
        ),
    ],
)
@torch.no_grad()
def test_attention_with_relative_positions_is_a_block(kind, settings, last_layer):
    model, example = text_model(kind, initializer_range=0.5, **settings)
    structure = analyse(model, example)
    attention = {name: block for name, block in structure.blocks.items() if "attention" in name}
    assert (len(structure.blocks), len(attention)) == (4, 2)
    first, last = attention
    assert last in analyse(apply_plan(model, structure.plan({}, [first])), example).blocks
    pruned = apply_plan(model, structure.plan({}, attention))
    for name, parameter in model.named_parameters():
        if "attention" in name and name.rpartition(".")[0].endswith(last_layer):
            parameter.zero_()
    torch.testing.assert_close(forward(pruned, example), forward(model, example))


def test_a_mean_over_channels_is_followed_in_a_norm_and_nowhere_else():
    normalised = nn.Sequential(nn.Conv2d(3, 8, 1), nets.ChannelNorm(8), nn.Conv2d(8, 2, 1))
    assert analyse(normalised, images(2)).layer_norms == {"1": 1}
    pooled = Composed(lambda m, x: m.b(m.a(x).mean(1, keepdim=True)), a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(1, 2, 1))
    assert "`mean`" in analyse(pooled, images(2)).left_whole["a"]


def test_a_mean_that_is_discarded_holds_nothing():
    def function(model, x):
        x = model.a(x)
        return (model.b(x), x.mean(1).flatten())[0]

    assert "a" in analyse(Composed(function, a=nn.Conv2d(3, 8, 1), b=nn.Conv2d(8, 2, 1)), images(2)).groups


def test_a_tensor_that_only_lends_its_type_keeps_its_channels():
    def function(model, x):
        x = model.a(x)
        return model.b(x + torch.arange(8).to(x) + torch.arange(8).type_as(x) + x.new_ones(8))

    assert "a" in analyse(Composed(function, a=nn.Conv2d(3, 4, 1), b=nn.Conv2d(4, 2, 1)), images(2)).groups


def test_a_weight_with_another_user_is_not_cut():
    """The model would still run, since the sum takes any width."""

    def function(model, x):
        return model.head(model.a(x)) + model.twin(x).sum(1, keepdim=True)

    model = Composed(function, a=nn.Linear(4, 8), twin=nn.Linear(4, 8, bias=False), head=nn.Linear(8, 2))
    model.twin.weight = model.a.weight
    structure = analyse(model, torch.randn(2, 4))
    assert not structure.groups
    assert structure.layers["a"].tied
    assert structure.left_whole["a"] == "a.weight is also used by twin"
    assert structure.left_whole["twin"] == "its weight is tied to a.weight"


@pytest.mark.parametrize("find", [analyse, find_layers_only])
def test_every_weight_outside_the_layers_has_a_reason(find):
    def function(model, x):
        x = model.up(model.rnn(model.table(x))[0].mT)
        return F.conv1d(x, 2 * model.computed.weight).mT @ model.bare

    model = Composed(
        function,
        table=nn.Embedding(20, 4),
        rnn=nn.GRU(4, 4),
        up=nn.ConvTranspose1d(4, 4, 2, groups=2),
        computed=nn.Conv1d(4, 4, 1),
        bare=nn.Parameter(torch.ones(4, 2)),
        spare=nn.Linear(4, 4),
    )
    words = {"table": "table", "rnn": "recurrent", "up": "transposed", "computed": "computed", "bare": "matmul"}
    reasons = find(model, tokens()).left_whole
    assert reasons.keys() == {*words, "spare"}
    assert all(word in reasons[name] for name, word in words.items())


def test_widths_that_only_work_when_they_shrink_together_stay_whole():
    def function(model, x):
        x = model.a(x)
        return model.head(model.b(x).view(x.shape))

    model = Composed(function, a=nn.Linear(4, 8), b=nn.Linear(8, 8), head=nn.Linear(8, 2))
    assert not analyse(model, torch.randn(2, 4)).groups


def test_bisection_finds_the_one_group_that_fails():
    model = deep(8)
    model[5].a.append(nn.Unflatten(1, (4,)))
    structure = analyse(model, images(2))
    assert [name for name, reason in structure.left_whole.items() if "narrowed" in reason] == ["5.a.0"]
    assert len(structure.groups) == 8


def test_a_block_is_bypassed_only_where_its_last_relu_changes_nothing():
    assert list(analyse(deep(3), images(2)).blocks) == ["1.a", "2", "3"]


def test_a_deeper_model_takes_no_more_passes_and_no_copy_of_its_weights():
    def passes(model):
        storages = []
        model.register_forward_pre_hook(lambda m, _: storages.append(m[0][0].weight.untyped_storage().data_ptr()))
        analyse(model, images(2))
        assert len(set(storages)) == 1
        return len(storages)

    assert passes(deep(16)) == passes(deep(4))


def test_what_there_is_no_time_to_check_stays_whole():
    model, whole = deep(3), analyse(deep(3), images(2))
    found = []
    for checks in range(7):
        allowed = iter(range(checks))
        found.append(analyse(model, images(2), lambda allowed=allowed: next(allowed, None) is None))
        assert found[-1].complete == (found[-1].groups.keys() == whole.groups.keys())
        assert list(found[-1].blocks) in ([], list(whole.blocks))
        assert all("no time" in found[-1].left_whole[name] for name in whole.groups.keys() - found[-1].groups.keys())
    assert not found[0].groups
    assert found[-1].complete


def test_a_structure_survives_json():
    structure = analyse(*vit())
    read = from_json(Structure, to_json(structure), "the cache")
    removed = {name: np.array([1]) for name in structure.groups}
    assert read.plan(removed, read.blocks) == structure.plan(removed, structure.blocks)
    assert {**vars(read), "groups": None} == {**vars(structure), "groups": None}


def test_the_layers_alone_are_those_of_the_whole_structure():
    model = built(nets.ResNet)
    quick, whole = find_layers_only(model, images(2)), analyse(model, images(2))
    assert (quick.layers, quick.branch_ends, quick.groups, quick.blocks) == (whole.layers, whole.branch_ends, {}, {})


class TextNet(nn.Module):
    """A convolution over the tokens, or a residual layer with the batch first or second."""

    def __init__(self, layout):
        super().__init__()
        self.layout, self.table, self.head = layout, nn.Embedding(20, 8), nn.Linear(8, 3)
        self.body = nn.Conv1d(8, 8, 1) if layout == (0, 2, 1) else ResidualLinear()

    def forward(self, input_ids, attention_mask):
        states = self.body(self.table(input_ids).permute(self.layout)).permute(self.layout)
        return self.head((states * attention_mask[..., None]).mean(1))


class ResidualLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        return x + self.layer(x)


@pytest.mark.parametrize(("layout", "features"), [((0, 1, 2), ["body"]), ((1, 0, 2), []), ((0, 2, 1), [])])
def test_a_texts_features_have_the_batch_first_and_the_tokens_second(layout, features):
    example = {"input_ids": tokens(), "attention_mask": torch.ones_like(tokens())}
    assert list(analyse(TextNet(layout).eval(), example).features) == features


def test_features_lie_on_the_trunk_and_not_in_one_of_several_heads():
    def function(model, x):
        x = model.trunk(x)
        return torch.cat([model.boxes(x), model.scores(x)], 1)

    model = Composed(function, trunk=unit(3, 8), boxes=unit(8, 4), scores=unit(8, 2))
    assert list(analyse(model, images(2)).features) == ["trunk"]


def test_a_branch_that_is_called_by_keyword_is_a_block():
    model = Composed(lambda self, x: x + self.branch(input=x), branch=nn.Sequential(nn.Conv2d(3, 3, 1))).eval()
    structure, example = analyse(model, images(2)), images(2)
    assert len(structure.blocks) == 1
    assert torch.equal(apply_plan(model, structure.plan({}, structure.blocks))(example), example)
