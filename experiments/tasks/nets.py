"""The models that the benchmarks train for themselves."""

from itertools import pairwise

import timm
from torch import nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import Conv2dNormActivation, MultiScaleRoIAlign


def faster_rcnn(classes: int) -> nn.Module:
    """On the first three stages of an ImageNet ResNet-18, small enough to train on a CPU."""
    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True)
    stages = ("conv1", "bn1", "act1", "maxpool", "layer1", "layer2", "layer3")
    backbone = nn.Sequential(*(getattr(resnet, name) for name in stages), Conv2dNormActivation(256, 128, 1))
    backbone.out_channels = 128
    return FasterRCNN(
        backbone,
        min_size=320,
        max_size=320,
        rpn_anchor_generator=AnchorGenerator(((20, 56, 112),), ((0.75, 1.33),)),
        rpn_pre_nms_top_n_test=400,
        rpn_post_nms_top_n_test=100,
        rpn_pre_nms_top_n_train=600,
        rpn_post_nms_top_n_train=200,
        box_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
        box_head=TwoMLPHead(128 * 4 * 4, 512),
        box_predictor=FastRCNNPredictor(512, classes),
        box_batch_size_per_image=128,
        box_positive_fraction=0.5,
    )


def face_net() -> nn.Module:
    widths = (1, 32, 64, 128, 128)
    stages = (
        layer for before, after in pairwise(widths) for layer in (Conv2dNormActivation(before, after), nn.MaxPool2d(2))
    )
    return nn.Sequential(*stages, nn.Flatten(), nn.Linear(128 * 4 * 4, 128))
