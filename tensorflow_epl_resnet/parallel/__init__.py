"""EPL's strategies and configuration keys, for any Keras model on today's TensorFlow."""

from tensorflow_epl_resnet.parallel.blocks import mark_for_recomputation
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.config import Config
from tensorflow_epl_resnet.parallel.env import Env, init, replicate, set_default_strategy, split
from tensorflow_epl_resnet.parallel.trainer import Trainer

__all__ = [
    "Classifier",
    "Config",
    "Env",
    "Trainer",
    "init",
    "mark_for_recomputation",
    "replicate",
    "set_default_strategy",
    "split",
]
