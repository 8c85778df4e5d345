"""What `automc inspect` reports about a model."""

from dataclasses import dataclass, field

from automc.core._metrics import Metrics


@dataclass(frozen=True)
class LayerFacts:
    """One layer's costs, and what a search may choose for it."""

    name: str
    inputs: int
    outputs: int
    macs: int
    params: int
    """Its weights, without its bias and its normalisation."""
    latency_ms: float
    """Timed by itself."""
    int8_latency_ms: float
    group: str | None
    """The first of the layers that are pruned together with it."""
    widths: tuple[int, ...]
    """The channels that the group's first layer may keep."""
    block: str | None
    """The block with which it may be removed."""
    bits: tuple[int, ...]
    activation_bits: tuple[int, ...]
    sparsities: tuple[float, ...]
    left_whole: str | None
    """Why it keeps all its channels."""
    types: tuple[str, ...] = ()
    """In a language model, the ggml types that it may take. Its times are then those in F16 and in Q8_0."""
    low_rank: bool = False
    """Whether it may be split into two factors."""


@dataclass(frozen=True)
class OtherLayer:
    """A layer whose only choice is int8 or float, such as an embedding table or a recurrent layer."""

    name: str
    kind: str
    inputs: int
    outputs: int
    params: int
    bits: tuple[int, ...]
    left_whole: str


@dataclass(frozen=True)
class Inspection:
    """What `automc inspect` prints."""

    metric: str
    hardware: str
    baseline: Metrics
    layers: tuple[LayerFacts, ...]
    left_out: dict[str, str]
    """The kinds of choice that cannot help the goal, each with the reason."""
    warnings: tuple[str, ...]
    other_layers: tuple[OtherLayer, ...] = ()
    left_float: dict[str, str] = field(default_factory=dict)
    """Every product and constant that plain int8 leaves in float, with the reason."""
