"""Models from timm, torchvision and Hugging Face, built small here so that nothing is downloaded."""

import sys

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from PIL import Image

from automc.config import ImageConfig, ModelConfig
from automc.core import InputError
from automc.engine.prepare._inputs import preprocess
from automc.models import (
    BuildOptions,
    adapter_of,
    build,
    build_model,
    image_settings,
    load_weights,
    predict,
    save_weights,
)

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
VIT = SIZES | {"image_size": 16, "patch_size": 8}
TRAINING = BuildOptions(trains_new_weights=True)


def saved(folder, architecture, **settings):
    kind = getattr(transformers, architecture)
    model = kind(kind.config_class(**settings)).eval()
    model.save_pretrained(folder)
    return model, ModelConfig(source=f"hf:{folder}")


@pytest.mark.parametrize("task", [None, "classification"])
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("BertForMultipleChoice", SIZES | {"vocab_size": 9}),
        ("T5ForConditionalGeneration", {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 9}),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 9}),
        ("ViTForMaskedImageModeling", VIT),
    ],
)
def test_a_checkpoint_with_another_head_is_refused_by_name(tmp_path, architecture, settings, task):
    _, config = saved(tmp_path, architecture, **settings)
    with pytest.raises(InputError, match=f"is a {architecture}, which"):
        build(config, BuildOptions(task=task))


def test_a_masked_language_model_is_refused_with_the_task_that_takes_its_encoder(tmp_path):
    original, config = saved(tmp_path, "RobertaForMaskedLM", **SIZES, vocab_size=9)
    with pytest.raises(InputError, match=r"is a RobertaForMaskedLM, .* set `task: embedding`"):
        build_model(config)
    inputs, encoder = {"input_ids": torch.tensor([[0, 5, 2]])}, build(config, BuildOptions(task="embedding")).model
    torch.testing.assert_close(predict(encoder, inputs), [original.roberta(**inputs).last_hidden_state])


@pytest.mark.parametrize(
    ("source", "package", "extra"),
    [("timm:resnet18", "timm", "timm"), ("hf:tiny", "transformers", "hf"), ("net.onnx", "onnx2torch", "onnx")],
)
def test_a_missing_library_is_named_by_its_extra(monkeypatch, source, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(InputError, match=rf"pip install 'automc\[{extra}\]'"):
        build_model(ModelConfig(source=source))


def test_a_new_head_needs_training(tmp_path):
    original, config = saved(tmp_path, "ViTForImageClassification", **VIT, num_labels=5)
    config = config.model_copy(update={"args": {"num_labels": 3}})
    with pytest.raises(InputError, match=r"does not supply 2 of the weights .*classifier\.bias"):
        build_model(config)
    built = build(config, TRAINING)
    assert built.new_weights == ("classifier.bias", "classifier.weight")
    assert torch.equal(built.model.vit.embeddings.cls_token, original.vit.embeddings.cls_token)


def test_a_manifest_that_names_no_head_is_that_of_a_classifier(tmp_path):
    _, config = saved(tmp_path, "BertForTokenClassification", **SIZES, vocab_size=9)
    assert type(build_model(config, download=False)).__name__ == "BertForSequenceClassification"


@pytest.mark.parametrize("architecture", ["Dinov2Model", "ViTForImageClassification"])
def test_a_backbone_gives_its_class_token_and_is_rebuilt_from_its_arguments(tmp_path, architecture):
    (original, config), images = saved(tmp_path, architecture, **VIT), torch.randn(2, 3, 16, 16)
    built = build(config, BuildOptions(task=None if architecture == "Dinov2Model" else "embedding"))
    rebuilt = build_model(config.model_copy(update={"args": built.chosen_args}), download=False)
    load_weights(rebuilt, save_weights(built.model))
    for model in (built.model, rebuilt):
        assert adapter_of(model).task == "embedding"
        torch.testing.assert_close(predict(model, images), [original.base_model(images).last_hidden_state[:, 0]])


def test_a_detectors_boxes_are_those_of_its_own_processor(tmp_path):
    settings = VIT | {"image_size": [16, 16], "num_detection_tokens": 5, "num_labels": 3, "initializer_range": 0.5}
    (original, config), images = saved(tmp_path, "YolosForObjectDetection", **settings), torch.randn(1, 3, 16, 16)
    model = build_model(config)
    found = adapter_of(model).decoder(images)(*predict(model, images))
    (wanted,) = transformers.YolosImageProcessor().post_process_object_detection(original(images), threshold=0)
    torch.testing.assert_close([each[0] for each in found], [wanted[key] for key in ("boxes", "scores", "labels")])


def test_a_segmenter_gives_its_own_logits(tmp_path):
    stages = {key: [1] for key in ("depths", "sr_ratios", "num_attention_heads", "mlp_ratios", "patch_sizes")}
    settings = stages | {"num_encoder_blocks": 1, "hidden_sizes": [8], "strides": [2], "decoder_hidden_size": 8}
    original, config = saved(tmp_path, "SegformerForSemanticSegmentation", **settings)
    model, images = build_model(config), torch.randn(1, 3, 16, 16)
    assert adapter_of(model).task == "segmentation"
    torch.testing.assert_close(predict(model, images), [original(images).logits])


def settings_with(processor, folder, written=None):
    model, config = saved(folder, "ViTForImageClassification", **VIT)
    processor.save_pretrained(folder)
    return image_settings(config, model, written or ImageConfig(), preprocess)


@pytest.mark.parametrize("family", ["ViT", "ConvNext", "Levit", "EfficientNet", "MobileViT", "DeiT", "PoolFormer"])
def test_a_picture_becomes_what_the_processor_makes(tmp_path, family):
    published = {"size": {"shortest_edge": 288}} if family == "MobileViT" else {}
    processor = getattr(transformers, f"{family}ImageProcessor")(**published)
    colours = np.random.default_rng(1).integers(256, size=(8, 6, 3), dtype=np.uint8)
    picture = Image.fromarray(colours).resize((300, 430), Image.Resampling.BICUBIC)
    wanted = processor(picture, return_tensors="pt")["pixel_values"][0]
    assert (preprocess(picture, settings_with(processor, tmp_path)) - wanted).abs().mean() < 0.04 * wanted.std()


def test_stated_settings_are_kept_exactly_though_a_small_crop_is_rounded(tmp_path):
    found = settings_with(transformers.ConvNextImageProcessor(size={"shortest_edge": 56}, crop_pct=0.875), tmp_path)
    assert (found["size"], found["resize"], found["crop"]) == (56, "crop", 0.875)


def test_a_processor_that_cannot_be_matched_is_refused_unless_the_config_stands_in(tmp_path):
    padding = transformers.ViTImageProcessor(
        size={"height": 32, "width": 32}, do_pad=True, pad_size={"height": 64, "width": 64}
    )
    with pytest.raises(InputError, match="cannot make the pixels that the ViTImageProcessor"):
        settings_with(padding, tmp_path)
    assert settings_with(padding, tmp_path, ImageConfig(size=64, mean=0.5, std=0.5)) == {}


def test_timm_with_other_classes_needs_training(tmp_path):
    original = timm.create_model("test_resnet")
    safetensors.torch.save_model(original, tmp_path / "w.safetensors")
    args = {"pretrained_cfg_overlay": {"file": str(tmp_path / "w.safetensors")}}
    assert torch.equal(build_model(ModelConfig(source="timm:test_resnet", args=args)).fc.weight, original.fc.weight)
    config = ModelConfig(source="timm:test_resnet", args=args | {"num_classes": 3})
    with pytest.raises(InputError, match=r"does not supply 2 of the weights .*fc\.weight"):
        build_model(config)
    assert torch.equal(build(config, TRAINING).model.conv1[0].weight, original.conv1[0].weight)


def test_torchvision_with_other_classes_needs_training(tmp_path, monkeypatch):
    original, weights = torchvision.models.squeezenet1_1(), torchvision.models.SqueezeNet1_1_Weights.DEFAULT
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    (tmp_path / "hub/checkpoints").mkdir(parents=True)
    torch.save(original.state_dict(), tmp_path / "hub/checkpoints" / weights.url.rpartition("/")[2])
    config = ModelConfig(source="torchvision:squeezenet1_1", args={"num_classes": 3})
    with pytest.raises(InputError, match=r"does not supply 2 of the weights .*classifier\.1\.weight"):
        build_model(config)
    model = build(config, TRAINING).model
    assert torch.equal(model.features[0].weight, original.features[0].weight)
    assert model(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


def test_a_torchvision_segmenter_is_rebuilt_with_the_auxiliary_head_that_its_weights_bring(monkeypatch):
    def get_model(name, weights, aux_loss=False, **_):
        heads = [torch.nn.Conv2d(3, 2, 1) for _ in range(1 + bool(weights or aux_loss))]
        return torchvision.models.segmentation.FCN(torch.nn.Identity(), *heads)

    monkeypatch.setattr(torchvision.models, "get_model", get_model)
    built = build(ModelConfig(source="torchvision:fcn_resnet50"), BuildOptions())
    rebuilt = build_model(ModelConfig(source="torchvision:fcn_resnet50", args=built.chosen_args), download=False)
    assert rebuilt.state_dict().keys() == built.model.state_dict().keys()
