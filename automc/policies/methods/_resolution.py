from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from math import log
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.flop_counter import FlopCounterMode

from automc.core import LEAST_DIVERGENCE, Cost, InputError, first_line
from automc.models import forward
from automc.policies.methods._method import UNMEASURED, CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._resizing import is_image, patch_size, shrink_inside
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import CompressionChoice, Edits, Prices
from automc.surrogates import priors

_SMALLEST_IMAGE = 64
_SMALLEST_SHARE = 0.35
_MOST_SIZES = 20
_PROBED_PLACES = (0.0, 0.25, 0.55)
_CROP = 80
_EXAMPLES_TO_JUDGE_A_CROP = 32


@dataclass(frozen=True)
class _ResolutionChoice(CompressionChoice):
    """The shorter side at which the model runs."""

    crop: int = 100
    """The percentage of each side that a smaller image is made from, at the least."""

    def write(self, option: int, edits: Edits) -> None:
        super().write(option, edits)
        if option != self.uncompressed and self.crop < 100:
            edits.settings["crop"] = self.crop


class Resolution(CompressionMethod[_ResolutionChoice]):
    """Runs an image model on a smaller image, which it makes itself, so that its file takes what it always took.

    A classifier knows objects at the sizes that it was trained on (Touvron et al., FixRes, 2019). One that does not
    need the image's borders therefore loses them first, and its objects shrink less.
    """

    settings = ("resolution", "crop")

    def choices(self, context: MethodContext) -> list[_ResolutionChoice]:
        asked = context.space.resolution
        if asked is False or (asked == "auto" and not {"latency_ms", "macs"} & set(context.costs)):
            return []
        shapes = {leaf.shape[2:] for leaf in tree_leaves(context.example) if is_image(leaf)}
        if asked == "auto" and (not shapes or min(min(shapes)) < _SMALLEST_IMAGE):
            return []
        if len(shapes) != 1:
            return _decline(context, "the model's inputs are not images of one size")
        if context.config.searched("data.image.size"):
            return _decline(context, "data.image.size is searched")
        if context.free_axes:
            return _decline(context, "the file takes images of more than one size")

        full, patch = min(shapes.pop()), patch_size(context.model)
        sides = _usual_sides(full, patch) if asked == "auto" else sorted(set(asked) - {full})
        shares, failures = _try_sides(context, sides, full)
        if failures and (asked != "auto" or not shares):
            side = min(failures)
            return _decline(context, f"at {side} pixels, {failures[side]}")
        if not shares:
            return []
        shares[full] = 1.0
        times = {
            side: priors.TIME_AT_ANY_SIZE + (1 - priors.TIME_AT_ANY_SIZE) * share for side, share in shares.items()
        }
        factors: dict[Cost, Mapping[int, float]] = {"macs": shares, "latency_ms": times}
        options = tuple(shares)
        crops = asked == "auto" and _can_be_cropped(context, options[len(options) // 3])
        return [
            _ResolutionChoice("resolution", options, _CROP if crops else 100, cost_factors=factors, reversible=True)
        ]

    def apply(self, model: nn.Module, settings: Mapping[str, int], sample: Any) -> None:
        side, crop = settings.get("resolution", 0), settings.get("crop", 100)
        if side < 1 or not 0 < crop <= 100:
            raise InputError("A policy's `resolution` is a number of pixels. Its `crop` needs one, and is a percentage")
        if sample is not None:
            sides = [min(leaf.shape[2:]) for leaf in tree_leaves(sample) if is_image(leaf)]
            if not sides or side > min(sides):
                raise InputError(f"The policy's resolution of {side} needs images that are at least as large")
        _shrink(model, side, crop)

    def caveat(self, settings: Mapping[str, int]) -> str | None:
        if settings.get("crop", 100) == 100:
            return None
        return (
            f"The best model ignores the image's borders, and may see only the central {settings['crop']}%. "
            "To keep the whole image, list the sizes in space.resolution."
        )

    def probes(self, choices: Sequence[_ResolutionChoice]) -> list[Probe]:
        """A few small sizes, where enough answers change to be counted."""
        places = [(each, int(place * (len(each.options) - 1))) for each in choices for place in _PROBED_PLACES]
        return [Probe(-1, choice, choice.options[at]) for choice, at in dict.fromkeys(places)]

    @torch.no_grad()
    def measure(self, choice: _ResolutionChoice, option: int, meter: SensitivityMeter) -> float:
        """The divergence that one size causes.

        It is not softened as a cut's is: a smaller image can inflate every logit, and change few answers.
        """
        outputs = forward(_shrunk(meter.model, option, choice.crop), meter.inputs)
        divergence = meter.task.divergence(outputs, forward(meter.model, meter.inputs))
        return max(float(divergence.nan_to_num(100.0)), LEAST_DIVERGENCE)

    def sensitivities(
        self, choices: Sequence[_ResolutionChoice], measured: Measured, meter: SensitivityMeter
    ) -> Prices:
        """One curve through all probes, since each alone is noisy. It is quadratic in the logarithm of the scale."""
        found = {}
        for choice in choices:
            curve = {side: log(choice.uncompressed / side) ** 2 for side in choice.options}
            probed = [side for side in choice.options if (choice.name, side) in measured]
            height = UNMEASURED
            if probed:
                height = sum(measured[choice.name, side] for side in probed) / sum(curve[side] for side in probed)
            found[choice.name] = {side: height * value for side, value in curve.items()}
        return found


def _decline(context: MethodContext, reason: str) -> list[_ResolutionChoice]:
    if context.space.resolution != "auto":
        raise InputError(f"space.resolution cannot be used: {reason}")
    context.left_out["resolution"] = reason
    return []


def _usual_sides(full: int, patch: int | None) -> list[int]:
    """Whole patches, or else steps of a power of two, which strides divide."""
    step = patch or 4
    while (1 - _SMALLEST_SHARE) * full / step > _MOST_SIZES:
        step *= 2
    return [side for side in range(step, full, step) if side >= _SMALLEST_SHARE * full]


def _shrink(model: nn.Module, side: int, crop: int) -> None:
    patch = patch_size(model)
    if patch and side % patch:
        raise InputError(f"the model's patches of {patch} pixels do not divide a resolution of {side}")
    shrink_inside(model, side, crop)


def _shrunk(model: nn.Module, side: int, crop: int = 100) -> nn.Module:
    """A model to try. It shares the weights of the original's layers, which resizing leaves as they are."""
    layers = (layer for layer in model.modules() if isinstance(layer, nn.Linear | nn.Conv2d))
    model = deepcopy(model, {id(layer.weight): layer.weight for layer in layers})
    _shrink(model, side, crop)
    return model


@torch.no_grad()
def _try_sides(context: MethodContext, sides: Sequence[int], full: int) -> tuple[dict[int, float], dict[int, str]]:
    """The share of the MACs that stays at each side that the model can take, and why it cannot take the others."""
    example = tree_map(lambda tensor: tensor[:1], context.example)
    wanted, whole = _shapes_and_work(context.model, example)
    if context.task and context.task.predicts_boxes and any(len(shape) == 4 for shape in wanted):
        return {}, dict.fromkeys(sides, "the detector's boxes would be relative to other cells")
    shares, failures = {}, {}
    for side in sides:
        if side > full:
            failures[side] = f"it would be larger than the data's {full}"
            continue
        try:
            shapes, work = _shapes_and_work(_shrunk(context.model, side), example)
        except Exception as error:  # A model that takes only one size may raise anything.
            failures[side] = f"the model fails: {first_line(error)}"
            continue
        if shapes != wanted:
            failures[side] = "the model's outputs change their shape"
        elif work >= whole:
            failures[side] = "the model does no less work"
        else:
            shares[side] = work / whole
    return shares, failures


def _shapes_and_work(model: nn.Module, example: Any) -> tuple[list[torch.Size], int]:
    # `count_macs` turns the fast kernels off, to see into all of them, which is too slow for twenty sizes.
    with FlopCounterMode(display=False) as counter:
        return [output.shape for output in forward(model, example)], counter.get_total_flops()


@torch.no_grad()
def _can_be_cropped(context: MethodContext, side: int) -> bool:
    """Whether the model answers for the image as a whole, and at this side better from its centre than from all."""
    if not (context.task and context.task.judges_whole_images) or context.sample is None:
        return False
    inputs = context.sample(_EXAMPLES_TO_JUDGE_A_CROP)
    original = forward(context.model, inputs)
    if any(output.ndim > 2 for output in original):
        return False
    cropped, whole = (forward(_shrunk(context.model, side, crop), inputs) for crop in (_CROP, 100))
    return _decorrelation(cropped, original) < _decorrelation(whole, original)


def _decorrelation(outputs: list[Tensor], original: list[Tensor]) -> float:
    """An error that ignores each output's offset and their common scale, which a fine-tune repairs at once."""
    ours, theirs = ((each[0] - each[0].float().mean(0)).flatten() for each in (outputs, original))
    return 1 - float(torch.cosine_similarity(ours, theirs, 0))
