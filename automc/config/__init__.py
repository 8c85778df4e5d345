"""The typed config: its schema, YAML and overrides, and the Python code that it names."""

from automc.config._code import code_digest, load_code, split_hub
from automc.config._config import Config
from automc.config._credentials import without_credentials
from automc.config._data import AnnotatedImages, DataConfig, ImageConfig, ImageSize, height_and_width
from automc.config._dump import dump_config, json_schema
from automc.config._function_digest import function_digest
from automc.config._goal import GoalConfig
from automc.config._hyperparameters import default_of
from automc.config._load import load_config
from automc.config._model import ModelConfig
from automc.config._sections import ClusterConfig, MethodsConfig, SearchConfig, SpaceConfig, TrackingConfig
from automc.config._target import TargetConfig
from automc.config._train import TrainConfig
from automc.config._units import Limit
from automc.config._yaml import parse_yaml

__all__ = [
    "AnnotatedImages",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "GoalConfig",
    "ImageConfig",
    "ImageSize",
    "Limit",
    "MethodsConfig",
    "ModelConfig",
    "SearchConfig",
    "SpaceConfig",
    "TargetConfig",
    "TrackingConfig",
    "TrainConfig",
    "code_digest",
    "default_of",
    "dump_config",
    "function_digest",
    "height_and_width",
    "json_schema",
    "load_code",
    "load_config",
    "parse_yaml",
    "split_hub",
    "without_credentials",
]
