"""Asks whether merged blocks or low-rank factors would give the solver anything that its cuts do not.

    other_structures.py FOLDER [NAME ...]

Each residual branch is changed alone, in each way, refitted by least squares, and judged by its divergence on other
images. Its int8 kernels are timed. A knapsack then finds the least summed divergence that halves the branches' time,
or their weights: with cuts alone, and with each other kind of change beside them. Nothing is trained.
"""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import prod
from pathlib import Path
from typing import Any

import referee
import torch
import torch.nn.functional as F
from cifar_resnet import CifarResNet
from tasks.imagenette import ten_class_net
from torch import Tensor, nn

from automc.core import Kernel
from automc.models import load_weights_file
from automc.runtimes.timing._kernels import time_kernels

PRETRAINED = {
    "resnet18": "resnet18.a1_in1k",
    "lite0": "tf_efficientnet_lite0",
    "vit_tiny": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
# By the class of a block: its layers, and the module whose output ends the branch.
BRANCHES = {
    "Block": ("conv1 conv2", "bn2"),
    "BasicBlock": ("conv1 conv2", "bn2"),
    "InvertedResidual": ("conv_pw conv_dw conv_pwl", "bn3"),
    "Mlp": ("fc1 fc2", "drop2"),
}
SHARES, TEMPERATURE, RIDGE, MOST_ROWS = (0.75, 0.5, 0.25), 4.0, 1e-2, 20_000

Hooks = dict[nn.Module, Callable[[Tensor], Tensor]]
"""What replaces each module's output, given that output."""


@dataclass(frozen=True)
class Option:
    """One way to change a branch."""

    kind: str
    kernels: list[Kernel]
    divergence: float


def load(name: str, folder: Path) -> tuple[nn.Module, Tensor, Tensor]:
    """The model, the images to refit on, and those to judge on."""
    mean, std = referee.IMAGENET_MEAN, referee.IMAGENET_STD
    if name in PRETRAINED:
        model, data, counts = ten_class_net(PRETRAINED[name], str(folder / "weights")), "imagenette", (96, 24)
        mean, std = model.pretrained_cfg["mean"], model.pretrained_cfg["std"]
    else:
        model, data, counts = CifarResNet(int(name.removeprefix("resnet"))).eval(), "cifar10", (256, 128)
        load_weights_file(model, folder / f"weights/cifar_{name}.th")
    images = torch.from_numpy(referee.read_images(folder / f"data/{data}/validation.parquet", mean, std)[0])
    chosen = torch.randperm(len(images), generator=torch.Generator().manual_seed(0))[: sum(counts)]
    return model, *images[chosen].split(counts)


def rows_of(values: Tensor) -> Tensor:
    return values.movedim(1, -1).flatten(0, -2) if values.ndim == 4 else values.flatten(0, -2)


def shaped(rows: Tensor, like: Tensor) -> Tensor:
    return rows.view(like.movedim(1, -1).shape).movedim(-1, 1) if like.ndim == 4 else rows.view(like.shape)


def patches(values: Tensor, side: int, stride: int) -> Tensor:
    """What a convolution of this side reads at each position, with a one for its bias."""
    if values.ndim == 4:
        values = F.unfold(values, side, padding=side // 2, stride=stride).transpose(1, 2)
    return F.pad(rows_of(values), (0, 1), value=1)


def least_squares(inputs: Tensor, wanted: Tensor) -> Tensor:
    step = -(-len(inputs) // MOST_ROWS) | 1
    inputs, wanted = inputs[::step], wanted[::step]
    gram = inputs.T @ inputs
    gram += torch.diag(RIDGE * gram.diagonal() + 1e-6 * gram.diagonal().mean())
    return torch.linalg.solve(gram, inputs.T @ wanted)


def kernel_of(layer: Any, output: Tensor) -> Kernel:
    if isinstance(layer, nn.Linear):
        return Kernel(layer.in_features, layer.out_features, 1, (), (), tuple(output.shape[1:-1]), True)
    geometry = layer.groups, layer.kernel_size, layer.stride, tuple(output.shape[2:])
    return Kernel(layer.in_channels, layer.out_channels, *geometry, True)


def weights_of(kernel: Kernel) -> float:
    return kernel.inputs * kernel.outputs * prod(kernel.kernel) / kernel.groups


def run(model: nn.Module, images: Tensor, hooks: Hooks, watched: list[nn.Module], seen: dict[nn.Module, Any]) -> Tensor:
    """The softened log-probabilities. `seen` gets each watched module's input and output."""
    with ExitStack() as stack:
        for module in watched:
            stack.enter_context(
                module.register_forward_hook(lambda own, args, output: seen.update({own: (args[0], output.clone())}))
            )
        for module in hooks:
            stack.enter_context(module.register_forward_hook(lambda own, _, output: hooks[own](output)))
        return F.log_softmax(model(images) / TEMPERATURE, 1)


def changes(
    layers: list[Any], end: nn.Module, fit: dict[nn.Module, Any], now: dict[nn.Module, Any]
) -> Iterator[tuple[str, list[Kernel], Hooks]]:
    """`fit` holds the modules' inputs and outputs for the refit, and `now` those of the run that is judged."""
    first, last, wanted = layers[0], layers[-1], rows_of(fit[end][1])
    kernels = [kernel_of(layer, fit[layer][1]) for layer in layers]
    stride = prod(max(each.stride, default=1) for each in kernels)
    side = max(max(each.kernel, default=1) for each in kernels)
    yield "cut", kernels, {}
    if stride == 1 and kernels[0].inputs == kernels[-1].outputs:
        yield "cut", [], {end: lambda output: shaped(wanted.mean(0).expand_as(rows_of(output)).clone(), output)}

    merged = least_squares(patches(fit[first][0], side, stride), wanted)
    axes = len(kernels[-1].kernel)
    kernel = replace(kernels[-1], inputs=kernels[0].inputs, kernel=(side,) * axes, stride=(stride,) * axes)
    yield "merged", [kernel], {end: lambda output: shaped(patches(now[first][0], side, stride) @ merged, output)}

    hidden, axis, last_side = fit[last][0], 1 if axes else -1, max(kernels[-1].kernel, default=1)
    importance = rows_of(hidden).std(0) * last.weight.transpose(0, 1).flatten(1).norm(dim=1)
    for share in SHARES:
        count = max(round(share * len(importance) / 8) * 8, 8)
        kept = importance.topk(count).indices
        refit = least_squares(patches(hidden.index_select(axis, kept), last_side, 1), wanted)

        def narrowed(output: Tensor, kept: Tensor = kept, refit: Tensor = refit) -> Tensor:
            return shaped(patches(now[last][0].index_select(axis, kept), last_side, 1) @ refit, output)

        depthwise = [replace(each, inputs=count, outputs=count, groups=count) for each in kernels[1:-1]]
        narrow = [replace(kernels[0], outputs=count), *depthwise, replace(kernels[-1], inputs=count)]
        yield "cut", narrow, {end: narrowed}

    for share in SHARES:
        factors, hooks = kernels[1:-1], {}
        for layer, kernel in ((first, kernels[0]), (last, kernels[-1])):
            even = weights_of(kernel) / (weights_of(kernel) / kernel.outputs + kernel.outputs)
            rank, ones = max(round(share * even / 8) * 8, 8), (1,) * axes
            factors += [replace(kernel, outputs=rank), replace(kernel, inputs=rank, kernel=ones, stride=ones)]
            hooks[layer] = projection(rows_of(fit[layer][1]), rank)
        yield "low rank", factors, hooks


def projection(rows: Tensor, rank: int) -> Callable[[Tensor], Tensor]:
    """Onto a layer's principal outputs (Zhang et al., 2015)."""
    mean, basis = rows.mean(0), torch.linalg.eigh(rows.T.cov()).eigenvectors[:, -rank:]
    return lambda output: shaped((rows_of(output) - mean) @ basis @ basis.T + mean, output)


def options_of(model: nn.Module, fitting: Tensor, judged: Tensor) -> list[list[Option]]:
    """For each branch. The first leaves it as it is."""
    branches = []
    for block in model.modules():
        names, end = BRANCHES.get(type(block).__name__, ("", ""))
        if names and hasattr(block, end):
            branches.append(([getattr(block, name) for name in names.split()], getattr(block, end)))
    fit: dict[nn.Module, Any] = {}
    run(model, fitting, {}, [module for layers, end in branches for module in (*layers, end)], fit)
    original, found = run(model, judged, {}, [], {}), []
    for layers, end in branches:
        now: dict[nn.Module, Any] = {}
        found.append([])
        for kind, kernels, hooks in changes(layers, end, fit, now):
            changed = run(model, judged, hooks, layers, now) if hooks else original
            divergence = F.kl_div(changed, original, reduction="batchmean", log_target=True) * TEMPERATURE**2
            found[-1].append(Option(kind, kernels, float(divergence)))
    return found


def least_divergence(branches: list[list[Option]], kinds: set[str], cost_of: Callable[[Kernel], float]) -> float:
    limit = sum(cost_of(kernel) for options in branches for kernel in options[0].kernels) / 2
    front = [(0.0, 0.0)]
    for options in branches:
        priced = [(sum(map(cost_of, each.kernels)), each.divergence) for each in options if each.kind in kinds]
        sums, front = sorted((cost + more, total + own) for cost, total in front for more, own in priced), []
        for cost, total in sums:
            if cost <= limit and (not front or total < front[-1][1]):
                front.append((cost, total))
    return front[-1][1]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="holds weights/ and data/; see docs/benchmarks.md")
    parser.add_argument("names", nargs="*", default=["resnet20", "resnet56", *PRETRAINED])
    arguments = parser.parse_args()
    print("| Model | Halving the | Cuts alone | With merged blocks | With low rank |\n|---|---|---|---|---|")
    for name in arguments.names:
        branches = options_of(*load(name, arguments.folder))
        kernels = list({kernel for options in branches for each in options for kernel in each.kernels})
        times = {kernel: time.work for kernel, time in zip(kernels, time_kernels(kernels, 1, 1), strict=True)}
        for cost, cost_of in (("time", times.__getitem__), ("weights", weights_of)):
            least = [least_divergence(branches, {"cut", kind}, cost_of) for kind in ("cut", "merged", "low rank")]
            print(f"| {name} | {cost} |", " | ".join(f"{each:.2f}" for each in least), "|", flush=True)


if __name__ == "__main__":
    main()
