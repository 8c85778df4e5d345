"""Low-rank factorisation as a compression method: each convolution's choice of rank."""

from collections.abc import Sequence
from statistics import median

from automc.core import Layer
from automc.policies import is_plain_convolution
from automc.policies.methods._method import UNMEASURED, CompressionMethod, Measured, MethodContext, Probe
from automc.policies.methods._sensitivity import SensitivityMeter
from automc.search_spaces import WHOLE, FactorsChoice, Prices

_PERCENTS = (20, 30, 40, 50, 60, 70, 80, WHOLE)
_MILD, _DEEP = 60, 30
# The factor by which divergence grows from the mild option to the deep one, where that was not measured.
_USUAL_GROWTH = 5.0
# Below this, a second layer's own bytes outweigh what the factors save.
_FEWEST_CHANNELS_FOR_SIZE = 32


class LowRank(CompressionMethod[FactorsChoice]):
    """Factorises convolutions. An option is the percentage of the layer's MACs that its factors take."""

    def choices(self, context: MethodContext) -> list[FactorsChoice]:
        allowed = context.space.channels if context.space.low_rank == "auto" else context.space.low_rank
        if not allowed:
            return []
        fewest = _FEWEST_CHANNELS_FOR_SIZE if "size_bytes" in context.costs else 1
        layers = [
            name
            for name, layer in context.structure.layers.items()
            if layer.can_factorise
            and min(layer.inputs, layer.outputs) >= fewest
            and name not in context.excluded
            and is_plain_convolution(context.model.get_submodule(name))
        ]
        if layers and "latency_ms" in context.costs:
            context.left_out["low-rank factors"] = "each adds a layer, so they gain no more speed than narrowing does"
            return []
        return [FactorsChoice(f"{name}.factors", _PERCENTS, name) for name in layers]

    def probes(self, choices: Sequence[FactorsChoice]) -> list[Probe]:
        return [Probe(stage, choice, option) for stage, option in ((4, _MILD), (5, _DEEP)) for choice in choices]

    def sensitivities(self, choices: Sequence[FactorsChoice], measured: Measured, meter: SensitivityMeter) -> Prices:
        """Singular values fall about exponentially, so the other ranks lie on such a curve through the two."""
        mild = {each.name: measured[each.name, _MILD] for each in choices if (each.name, _MILD) in measured}
        growths = {name: measured[name, _DEEP] / mild[name] for name in mild if (name, _DEEP) in measured}
        usual_growth = median(growths.values() or [_USUAL_GROWTH])
        found = {}
        for choice in choices:
            layer, growth = meter.space.structure.layers[choice.layer], max(growths.get(choice.name, usual_growth), 1.0)
            # Layers differ too much for one to stand for another.
            own = {option: mild.get(choice.name, UNMEASURED) * growth ** _depth(layer, option) for option in _PERCENTS}
            found[choice.name] = own | {WHOLE: 0.0}
        return found


def _depth(layer: Layer, option: int) -> float:
    """Where an option's rank lies: at 0 for the mild one, and at 1 for the deep one."""
    own, mild, deep = (layer.rank_for(layer.inputs, layer.outputs, each / WHOLE) for each in (option, _MILD, _DEEP))
    return (mild - own) / max(mild - deep, 1)
