"""Writes the original as a GGUF file in F16, checks llama.cpp's answers against PyTorch's, and times it."""

from dataclasses import dataclass, replace
from time import perf_counter

import torch
from torch import Tensor

from automc.core import GGUF, InputError, Manifest, Metrics, ModelFile
from automc.engine.prepare._baseline import check_reward
from automc.engine.prepare.language._inputs import LanguageInputs
from automc.engine.trial._training_settings import device_of
from automc.engine.trial.language._workload import LanguageBaseline, LanguageWorkload, products_dtype
from automc.models.language import Decoder
from automc.reward import Goal
from automc.runtimes import LatencyTimer, timed_tokens
from automc.runtimes.gguf import as_f16
from automc.tasks import LanguageModelling, ScoredText, TokenScores, scored_positions

# Half precision alone stays well below this, and a wrong conversion goes far above it.
_FAITHFUL_KL = 0.02
_TIMING_SECONDS = 1.0
CONFIG_FILE = "config.json"


@dataclass(frozen=True)
class MeasuredBaseline:
    """The baseline's file, and the goal as it stands against it."""

    workload: LanguageWorkload
    file: ModelFile
    scores: TokenScores
    goal: Goal
    window_seconds: float
    """To score one window, on one core."""


def original_decoder(inputs: LanguageInputs) -> Decoder:
    # On a cluster, the GPUs may all be on other nodes.
    device = device_of(inputs.config) if torch.cuda.is_available() else "cpu"
    return Decoder(inputs.checkpoint.layout, inputs.checkpoint.tensor, products_dtype(inputs.config, device), device)


def scored_text(decoder: Decoder, windows: Tensor) -> ScoredText:
    states = [each[:, scored_positions(windows.shape[1])] for each in decoder.hidden_states(list(windows.split(1)))]
    return ScoredText(windows, torch.cat(states).to("cpu", decoder.dtype))


def measure_language_baseline(inputs: LanguageInputs, decoder: Decoder, timer: LatencyTimer) -> MeasuredBaseline:
    config, checkpoint, layout, cores = inputs.config, inputs.checkpoint, decoder.layout, torch.get_num_threads()
    assert config.model and config.metric

    def stored(name: str) -> Tensor:
        tensor = checkpoint.tensor(name)
        if not tensor.half().isfinite().all():
            raise InputError(f"model.source: {name} holds NaN, or a value beyond float16's range")
        return as_f16(tensor) if tensor.ndim == 2 else tensor

    file = inputs.format.write(inputs.space.untouched(), stored)
    (timing,) = timer.in_turn([(file, timed_tokens())], _TIMING_SECONDS)
    metrics = Metrics(0.0, timing.ms, layout.macs(), layout.params(), file.size_bytes)
    workload = LanguageWorkload(
        config=config,
        task=LanguageModelling(config.metric),
        space=inputs.space,
        format=inputs.format,
        vectors={name: checkpoint.tensor(name).float() for name, shape in layout.shapes.items() if len(shape) == 1},
        head=decoder.head().cpu(),
        train=inputs.text.train,
        validation=scored_text(decoder, inputs.text.validation),
        openings=inputs.openings,
        words=inputs.words,
        manifest=Manifest(source=config.model.source, args=config.model.args, file=GGUF),
        files={CONFIG_FILE: ModelFile(checkpoint.config.to_json_string().encode())},
        baseline=LanguageBaseline(metrics, timer.hardware()),
    )
    started = perf_counter()
    scores = workload.scores(file, cores)
    window_seconds = (perf_counter() - started) * cores / len(inputs.text.validation)
    if scores.values["kl"] > _FAITHFUL_KL:
        raise InputError(
            f"llama.cpp does not compute what this model does: in F16 it diverges by {scores.values['kl']:.3f} already"
        )
    scores = as_the_original(scores)
    metrics = replace(metrics, score=scores.values[config.metric])
    goal = Goal(config.goal, metrics, inputs.reward, higher_is_better=False, out_of_100=False)
    check_reward(goal)
    workload = replace(workload, baseline=replace(workload.baseline, metrics=metrics))
    return MeasuredBaseline(workload, file, scores, goal, window_seconds)


def as_the_original(scores: TokenScores) -> TokenScores:
    """The baseline stands for the original, so that a bound on the loss of `kl` is one on the divergence itself."""
    return TokenScores(scores.values | {"kl": 0.0}, scores.standard_errors | {"kl": 0.0})
