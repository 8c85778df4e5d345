"""Reads what a search showed, for fit_priors.py: from `evidence.json`, or else from the trial log.

Older run folders have no such file, and their logs hold neither the sensitivities nor a fine-tune's divergence before
training. Those are estimated here, from the few sensitivities in `summary.json` and from the untrained trials.
"""

import glob
import re
from collections.abc import Callable
from functools import partial
from math import log, log1p
from pathlib import Path

import pyarrow.parquet

from automc.config import Config, load_config
from automc.core import INT8, ChoiceEffect, InputError, Point, Policy, Summary, Trial, from_json
from automc.engine.planning import BASELINE, TrialHistory
from automc.reward import Goal
from automc.store import EVIDENCE, RunFolder
from automc.surrogates import DivergenceModel, Evidence, FineTune, priors


def evidence_of(folder: RunFolder) -> Evidence:
    path = folder.path / EVIDENCE
    evidence = from_json(Evidence, path.read_bytes(), path) if path.is_file() else _from_the_log(folder)
    if not evidence.is_usable:
        raise InputError("its evidence holds impossible numbers")
    return evidence


def _from_the_log(folder: RunFolder) -> Evidence:
    summary, trials = folder.require_summary(), {trial.number: trial for trial in folder.trials()}
    config = load_config(folder.path / "config.yaml")
    if not (summary.baseline and summary.effects and config.space and config.always_distils) or summary.preset:
        raise InputError("it is not a finished search that prunes or quantizes through ONNX, and distils")
    goal = Goal(config.goal, summary.baseline, None, summary.higher_is_better, summary.out_of_100)
    history = TrialHistory(goal, summary.hardware, summary.standard_error or 0.0, distils=True)
    history.add(trials.values())
    examples = _count_examples(config)
    passes = priors.USEFUL_PASSES_AUGMENTED if config.data.augment else priors.USEFUL_PASSES
    fine_tunes = _fine_tunes(summary, trials, passes * examples)
    model, labelled = (folder.identity() or {}).get("model.weights", ""), not config.data.unlabelled
    return Evidence(model, summary.baseline.params, examples, labelled, tuple(fine_tunes), tuple(history.drops()))


def _count_examples(config: Config) -> int:
    """About, since a header and a held-out part are counted too."""
    count = 0
    for path in map(Path, glob.glob(str(config.data.train))):  # noqa: PTH207
        if path.suffix == ".parquet":
            count += pyarrow.parquet.read_metadata(path).num_rows
        elif path.suffix in (".csv", ".tsv", ".jsonl", ".txt"):
            count += path.read_bytes().count(b"\n")
    if not count:
        raise InputError("its training examples cannot be counted")
    return count


def _fine_tunes(summary: Summary, trials: dict[int, Trial], useful_examples: int) -> list[tuple[FineTune, float]]:
    """As the search's `Surrogate` saw them, but for the estimated sensitivities."""
    scored = [trial for trial in trials.values() if trial.divergence is not None and trial.number != BASELINE]
    points = {number: _changes(trial.policy, trials[BASELINE].policy) for number, trial in trials.items()}
    untrained = [(points[trial.number], trial.divergence or 0.0) for trial in scored if trial.fidelity == "repaired"]
    model = _estimated_model(summary, trials, list(points.values()))
    modelled = [(point, each) for point, each in untrained if point and point.keys() <= model.sensitivities.keys()]

    def is_mixed(point: Point) -> bool:
        return 0 < len(point.keys() & model.settings) < len(point)

    model = model.fitted(modelled).fitted([(point, each) for point, each in modelled if not is_mixed(point)])

    def before(point: Point) -> float:
        measured = next((divergence for other, divergence in untrained if other == point), None)
        if measured is None:
            return model(point)
        return max(measured, model(point)) if is_mixed(point) else measured

    def examples(trial: Trial) -> float:
        if trial.parent is None:
            return trial.examples
        parent = trials[trial.parent]
        share = min(model(points[parent.number]) / model(points[trial.number]), 1.0)
        return trial.examples - parent.examples + priors.INHERITED_TRAINING * share**2 * examples(parent)

    fine_tunes = []
    for trial in scored:
        point = points[trial.number]
        # The log says too little of other choices to tell how far they took a model from the original.
        is_known = point.keys() <= model.sensitivities.keys() or point in [other for other, _ in untrained]
        if trial.examples and point and is_known:
            seen = useful_examples * log1p(examples(trial) / useful_examples)
            fine_tunes.append((FineTune(before(point), seen, model.share_of_settings(point)), trial.divergence or 0.0))
    return fine_tunes


def _changes(policy: Policy, original: Policy) -> Point:
    """What a policy changes, beyond int8."""
    changes: Point = dict.fromkeys(policy.removed_blocks, 0)
    # A crop goes with its resolution.
    changes |= {name: value for name, value in policy.settings.items() if name != "crop"}
    for name, layer in policy.layers.items():
        if layer.channels < original.layers[name].channels:
            changes[f"{name}.channels"] = layer.channels
        if layer.bits < INT8:
            changes[f"{name}.bits"] = layer.bits
        if layer.sparsity:
            changes[f"{name}.density"] = round(100 * (1 - layer.sparsity))
    return changes


def _estimated_model(summary: Summary, trials: dict[int, Trial], points: list[Point]) -> DivergenceModel:
    """The summary has the sensitivity of about one option of each choice. The others follow a curve through it."""
    widths = {name: layer.channels for name, layer in trials[BASELINE].policy.layers.items()}
    sides = [trial.point["resolution"] for trial in trials.values() if "resolution" in trial.point]
    curves: dict[str, Callable[[int], float]] = {}
    for effect in summary.effects:
        curves |= _curves(effect, widths, max(sides, default=0), curves)
    sensitivities = {
        name: {point[name]: curve(point[name]) for point in points if name in point} for name, curve in curves.items()
    }
    return DivergenceModel(sensitivities, settings=frozenset(sensitivities.keys() & {"resolution"}))


def _curves(
    effect: ChoiceEffect, widths: dict[str, int], side: int, known: dict[str, Callable[[int], float]]
) -> dict[str, Callable[[int], float]]:
    """Sensitivity grows as the square of the share cut, of the resolution's logarithm, or of the rounding step."""
    sensitivity, layers = effect.sensitivity, [name for name in effect.layers if name in widths]

    def narrowed(whole: int, measured_at: int, amount: float, width: int) -> float:
        return amount * ((whole - width) / max(whole - measured_at, 1)) ** 2

    def of_layers(measured_at: int) -> dict[str, Callable[[int], float]]:
        amount = sensitivity / max(len(layers), 1)
        return {f"{name}.channels": partial(narrowed, widths[name], measured_at, amount) for name in layers}

    if found := re.fullmatch(r"removing (.*)", effect.change):
        inside = {name: curve for name, curve in of_layers(0).items() if name not in known}
        return inside | {found[1]: lambda _: sensitivity}
    if found := re.fullmatch(r"narrowing.* to (\d+) channels", effect.change):
        return of_layers(int(found[1]))
    if found := re.fullmatch(r"setting resolution to (\d+)", effect.change):
        measured_at = int(found[1])
        return {"resolution": lambda own: sensitivity * (log(side / own) / log(side / measured_at)) ** 2}
    if found := re.fullmatch(r"storing its weights in (\d+) bits", effect.change):
        bits = int(found[1])
        return {f"{name}.bits": lambda own: sensitivity * 4.0 ** (bits - own) for name in layers}
    return {}
