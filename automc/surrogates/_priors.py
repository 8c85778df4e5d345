"""What the surrogates assume before any trial. docs/architecture.md has their equations.

Each number gives its meaning and then its source, which is one of these:

- CIFAR: set by hand to suit searches of ResNet-20 and ResNet-56 on CIFAR-10, and not fitted to other models.
- Judgement: a round figure that no measurement has been made for.
- A paper, a file format, or a named measurement.

A "deviation" is a standard deviation. Regression, reranking and tagging scale their divergences to suit `DROP`,
in their own files.

`RECOVERY`, `DROP` and `AGREEMENT_DROP` are where `experiments/fit_priors.py` starts from. A search takes its results,
in `fitted_priors.json`, in their place.
"""

from math import log
from typing import NamedTuple


class Normal(NamedTuple):
    """A Gaussian prior."""

    mean: float
    deviation: float


# Sensitivities

SENSITIVITY_TEMPERATURE = 4.0
"""Softens the predictions that are compared: the original is all but certain of its training examples. CIFAR."""
ROUNDING_ERRORS = {2: 0.119, 3: 0.0374, 4: 0.0115, 5: 0.0035, 6: 0.00104, 7: 0.0003}
"""By bits, the share of a normal variable's energy that the best uniform quantizer loses. Max (1960)."""
ROUNDING_DISCOUNT = 0.3
"""The weight of rounding and sparsity beside cuts: their errors are independent, and refits undo much. CIFAR."""

# DivergenceModel

DIVERGENCE_SCALE_DEVIATION = 3.0
"""Of the logarithm of its scale, which is all but free. Judgement."""
DIVERGENCE_POWER_DEVIATION = 0.25
"""Of the logarithm of the power by which cuts compound. CIFAR."""
LAYER_WEIGHT_DEVIATION = 0.35
"""Of the logarithm of the factor by which one layer's sensitivities are wrong. CIFAR."""
SETTING_WEIGHT_DEVIATION = 0.7
"""The same for a setting of the whole model, which does not compound as cuts do. Judgement."""
DIVERGENCE_NOISE = 0.08
"""The deviation of the logarithm of a trial's divergence about the model. CIFAR."""
DIVERGENCE_NOISE_FLOOR = 0.003
"""The absolute noise in a divergence, which swamps what quantization alone leaves. CIFAR."""

# RecoveryModel

RECOVERY = {
    # The logarithm of the share of its divergence that a fine-tune keeps at its start. CIFAR.
    "log_scale": Normal(-0.1, 0.25),
    # Of the divergence before training. CIFAR.
    "power": Normal(0.95, 0.1),
    # The exponent of the examples. It is held tightly: a short fine-tune's quick gains would promise too much. CIFAR.
    "rate": Normal(0.3, 0.025),
    # The logarithm of the share of a setting's divergence that a fine-tune's first steps leave. Measured: 1,500 to
    # 3,000 examples left 0.35 to 0.43 of it, on EfficientNet-Lite0 at 112 and 128 pixels and on ViT-tiny at 128.
    "of_settings": Normal(-0.85, 0.25),
    # The exponent of the examples for that divergence, much of which is detail that a small image lacks. Measured:
    # EfficientNet-Lite0 at 112 pixels had 0.069 after 2,000 examples, and 0.064 after 9,000.
    "rate_of_settings": Normal(0.1, 0.04),
}
"""The model's parameters, in its order."""
RECOVERY_WARM_UP_EXAMPLES = 2000
"""The examples after which divergence falls as a power law. CIFAR."""
RECOVERY_NOISE = 0.06
"""The deviation of the logarithm of the longest fine-tune's divergence about the model. CIFAR."""
USEFUL_PASSES, USEFUL_PASSES_AUGMENTED = 4, 16
"""The passes over the data after which an example teaches half as much as a new one. CIFAR."""
INHERITED_TRAINING = 0.9
"""The share of a parent's training that its child keeps, if nothing more is cut. CIFAR."""
USEFUL_EXAMPLES_IN_FEW_BITS = 20_000
"""The most examples before one teaches half as much, where weights have 2 or 3 bits. Measured: a ResNet-20 of
45 kB diverged 0.42 untrained, 0.21 after 51,000 examples, and 0.17 after 205,000."""
INHERITED_TRAINING_IN_FEW_BITS = 0.3
"""The share that a child keeps there. Measured on two children of that size: 0 and 0.6."""

# ScoreDropModel

DROP = {"log_scale": Normal(log(14.0), 0.8), "log_power": Normal(log(1.15), 0.12)}
"""Points lost = scale × divergence ^ power. Regression scales its divergence to suit. CIFAR."""
AGREEMENT_DROP = {"log_scale": Normal(log(25.0), 1.2), "log_power": Normal(log(0.65), 0.25)}
"""The same without labels, where no changed answer is a gain. Noise changes answers in proportion to its size, and
the divergence by its square, so the power starts at a half. A regression's agreement has a power of 1. Judgement."""
DROP_NOISE = 0.12
"""The deviation of a trial's drop about the curve, as a share of it. CIFAR."""
DROP_ERROR, ESTIMATED_DROP_ERROR = 0.6, 2.0
"""The error of a drop on the validation set, and on an estimate's examples, in the score's standard errors. CIFAR."""
TRAINED_DROP_PRIOR = 3.0
"""The points lost, in standard errors, that count as agreeing with the curve before any long fine-tune. Judgement."""

# Learning across searches

LARGE_MODEL_PARAMS, PARAMS_FOR_AN_EXAMPLE = 1_000_000, 200
"""A model with more parameters than both knows more than its data could teach it again. Judgement."""
SEARCH_SHARE_OF_THE_VARIANCE = 0.25
"""The share of a prior's variance that lies between searches of one model. The rest is between models. Judgement."""
MODELS_IN_A_PRIOR = 5
"""The number of a user's other models that weigh as much as the prior that ships. Judgement."""

# The latency model and its correction

TABLE_SCALE_DEVIATION, SAVING_DEVIATION, MIXING_DEVIATION = 0.1, 0.3, 1.0
"""Relative errors of the table's scale, of each width's saving, and of the cost of mixed precisions. Judgement."""
FACTOR_DEVIATION = 0.2
"""The relative error of the logarithm of a setting's factor on latency. Judgement."""
TIMING_NOISE = 0.03
"""The relative deviation of a trial's latency. CIFAR."""
FOREIGN_TABLE_SHARE = 0.85
"""The share of a file's time that its layers take, on a runtime that the table was not measured on. Judgement."""

TIME_AT_ANY_SIZE = 0.1
"""The share of a file's time that does not shrink with the resolution, the resize included. Judgement."""

# The file's size

FLOAT_LAYER_BYTES, INT8_LAYER_BYTES, PACKED_LAYER_BYTES = (4, 90), (12, 290), (3, 245)
"""What a layer stores beside its weights: for each output, and for its nodes. The ONNX writer; a test checks them."""
MASK_NODE_BYTES, GROUP_NODE_BYTES, UNPACKING_BYTES = 140, 240, 300
"""The nodes of a sparse layer, of one with a scale for each group of weights, and of each bit-width. The same."""

# The speed of training, until a fine-tune has been timed

TRAINING_TO_SCORING = 4.5
"""A training step's time for an example, over that of scoring it with the baseline file. CIFAR."""
TRAINING_TIME_POWER = 0.7
"""A step's time is proportional to this power of the MACs. CIFAR."""
THREAD_SCALING_POWER = 0.85
"""Training's speed is proportional to this power of the cores. Judgement."""

TRAINING_SHARE_OF_THE_FINISH = 0.7
"""The share of the long fine-tune's time that reaches the winner as training. CIFAR."""
SCORING_A_COMPRESSED_FILE = 0.7
"""The time that a trial's file takes over the validation set, as a share of the baseline's. Judgement."""

# The controller's reward

ELASTICITY, LEAST_ELASTICITY, MOST_ELASTICITY = 3.0, 1.0, 12.0
"""The percent of divergence that one percent of cost is worth, where the front cannot tell, and its bounds. CIFAR."""

# The uncertainty of a forecast, in the expected improvement

FORECAST_DROP_DEVIATION, FORECAST_LATENCY_DEVIATION, FORECAST_SIZE_DEVIATION = 0.12, 0.02, 0.005
"""Relative deviations of the points lost, the latency and the size. CIFAR."""
FORECAST_COUNTING_NOISE = 0.75
"""The share of a Poisson count's deviation that the new mistakes have, as the same examples stay hard. Judgement."""

# Language models

LANGUAGE_RECOVERY = 0.9
"""The share of a quantized model's loss that distilling its scales leaves, until a fine-tune has shown. Judgement."""
LANGUAGE_DROP_MARGIN = 0.015
"""The share by which a forecast of the loss is raised, so that a model near the goal's bound meets it. Judgement."""
