"""What the config lets a search choose for this model, and whether that makes sense."""

from dataclasses import replace
from typing import Any

from automc.config import Config
from automc.core import FLOAT_BITS, INT8, Choice, InputError, Policy
from automc.engine.prepare._baseline import BaselineResult
from automc.engine.prepare._inputs import Inputs
from automc.engine.trial._workload import scheme_of
from automc.graph import analyse
from automc.runtimes import stores_coded
from automc.search_spaces import (
    CompressionSpace,
    build_menu,
)


def find_menu(inputs: Inputs, measured: BaselineResult) -> CompressionSpace:
    config = inputs.config
    structure = analyse(inputs.subject.model, inputs.subject.inputs(2))
    schemes = [scheme_of(config.fixed({"methods.sparsity": each})) for each in method_options(config, "sparsity")]
    # Where the pattern is searched, a layer may only take the sparsities that every pattern allows.
    scheme = min(schemes, key=lambda each: each.sparsity != "2:4")
    space = config.space
    if space and not stores_coded(config.target):
        plain = {"sparsity": False} | ({"bits": (INT8, FLOAT_BITS)} if "size_bytes" in measured.goal.costs else {})
        space = space.model_copy(update={key: value for key, value in plain.items() if getattr(space, key) == "auto"})
    return build_menu(structure, space, scheme, measured.goal.costs)


def check_menu(config: Config, menu: CompressionSpace, applied: Policy | None) -> None:
    if not applied and config.space and not menu.knobs and not config.hyperparameters():
        reasons = [f" {name} stays whole: {reason}." for name, reason in menu.structure.left_whole.items()]
        raise InputError(f"Nothing that `space` allows can help this goal on this model.{''.join(reasons[:1])}")
    leanest = applied or menu.policy({knob.name: knob.options[0] for knob in menu.knobs if knob.kind != "width"})
    schemes = [replace(menu.scheme, granularity=each) for each in method_options(config, "granularity")]
    if not stores_coded(config.target) and any(scheme.coded(leanest) for scheme in schemes):
        raise InputError(
            "LiteRT, OpenVINO and opsets under 18 take only float and int8 by channel: no fewer bits, and no sparsity"
        )


def method_options(config: Config, method: str) -> tuple[Any, ...]:
    """The values that a key under `methods` may take."""
    searched = [each for each in config.hyperparameters() if each.name == f"methods.{method}"]
    return searched[0].options if searched and isinstance(searched[0], Choice) else (getattr(config.methods, method),)
