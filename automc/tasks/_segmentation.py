import torch
import torch.nn.functional as F
from torch import Tensor

from automc.core import InputError
from automc.data import IGNORED, MaskTargets, Split
from automc.tasks._task import Predict, Task, as_logits, ends_in_sigmoid

_GRID = 16
_NEAR_CHANCE_KAPPA = 0.05


class Segmentation(Task):
    """Semantic segmentation. The first output holds each class's logits, as N × classes × H × W, at any resolution.

    One channel means foreground against background. An example's statistics are its outputs on a grid of 16 × 16
    pixels, for the divergence, and each class's counts of pixels that are both true and predicted, true, and predicted.
    """

    target_format = MaskTargets()
    output_names = ("logits",)
    _ends_in_sigmoid = False

    def check(self, outputs: list[Tensor], targets: Tensor, classes: int) -> None:
        if outputs[0].ndim != 4:
            raise InputError(
                "Segmentation needs logits of batch × classes × height × width, "
                f"but the model's first output has the shape {tuple(outputs[0].shape)}"
            )
        width = max(outputs[0].shape[1], 2)
        if classes > width:
            raise InputError(f"data.classes lists {classes}, but the model has only {width} classes")
        if (label := int(targets.max())) >= width:
            raise InputError(
                f"The masks hold the value {label}, but the model has only {width} classes. List the masks' values in "
                "the order of the outputs, in data.classes, or set data.ignore_index"
            )

    def adapt(self, outputs: list[Tensor], targets: Tensor) -> None:
        self._ends_in_sigmoid = ends_in_sigmoid(outputs[0])

    def pseudo_labels(self, outputs: list[Tensor]) -> Tensor:
        logits = self._logits(outputs)
        return logits.argmax(1).to(torch.int8 if logits.shape[1] <= 2**7 else torch.int16)

    def label(self, predict: Predict, split: Split) -> tuple[Tensor, list[Tensor]]:
        def labelled(inputs: Tensor, _: Tensor) -> list[Tensor]:
            outputs = predict(inputs)
            masks = self.pseudo_labels(outputs)
            return [masks, *self.reduce(outputs, masks)]

        masks, *statistics = split.collect(labelled)
        return masks, statistics

    def loss(self, outputs: list[Tensor], targets: Tensor) -> Tensor:
        logits = _resized(self._logits(outputs), targets)
        total = F.cross_entropy(logits, targets.long(), ignore_index=IGNORED, reduction="sum")
        return total / (targets != IGNORED).sum().clamp_min(1)

    def divergence(self, outputs: list[Tensor], original: list[Tensor], temperature: float = 1.0) -> Tensor:
        """The mean KL divergence of a pixel, scaled by the squared temperature."""
        theirs = F.log_softmax(self._logits(original) / temperature, 1)
        ours = F.log_softmax(_resized(self._logits(outputs), theirs) / temperature, 1)
        return F.kl_div(ours, theirs, reduction="none", log_target=True).sum(1).mean() * temperature**2

    def reduce(self, outputs: list[Tensor], targets: Tensor) -> list[Tensor]:
        counts = []
        # An image at a time, since logits at the mask's resolution may be many times the size of the outputs.
        for logits, mask in zip(self._logits(outputs), targets, strict=True):
            counted = mask != IGNORED
            predicted, true = _resized(logits[None], mask)[0].max(0).indices[counted], mask[counted].long()
            each = (true[true == predicted], true, predicted)
            counts.append(torch.stack([torch.bincount(pixels, minlength=len(logits)) for pixels in each]))
        return [F.interpolate(outputs[0].float(), (_GRID, _GRID), mode="nearest-exact"), torch.stack(counts)]

    def score(self, statistics: list[Tensor], targets: Tensor) -> float:
        """The IoU over all images, averaged over the classes that are true or predicted somewhere."""
        both, true, predicted = statistics[1].sum(0).double()
        union = true + predicted - both
        return 100 * float((both / union)[union > 0].mean()) if union.any() else 0.0

    def near_chance(self, statistics: list[Tensor], targets: Tensor) -> bool:
        """Whether Cohen's kappa over the pixels is near 0, as for a model that predicts only the background."""
        both, true, predicted = statistics[1].sum(0).double() / statistics[1][:, 1].sum()
        chance = float(true @ predicted)
        return float(both.sum()) - chance < _NEAR_CHANCE_KAPPA * (1 - chance)

    def standard_error(self, statistics: list[Tensor], targets: Tensor) -> float:
        rows = torch.arange(len(targets))
        # The score needs no masks, so the rows stand in for them.
        return self._jackknife_error(statistics, rows, rows)

    def _logits(self, outputs: list[Tensor]) -> Tensor:
        values = outputs[0].float()
        if self._ends_in_sigmoid:
            values = values.logit(1e-7)
        if values.shape[1] == 1:
            return torch.cat([torch.zeros_like(values), values], 1)
        return as_logits(values)


def _resized(logits: Tensor, like: Tensor) -> Tensor:
    if logits.shape[-2:] == like.shape[-2:]:
        return logits
    return F.interpolate(logits, like.shape[-2:], mode="bilinear")
