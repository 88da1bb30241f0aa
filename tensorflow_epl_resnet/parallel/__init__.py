"""EPL's strategies and configuration keys, for any Keras model on today's TensorFlow.

A worker is one process with one device. A copy is one whole data-parallel instance of the model:
one worker, or with a pipeline one worker for each stage.
"""

from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.config import Config
from tensorflow_epl_resnet.parallel.env import Env, init, replicate, set_default_strategy, split
from tensorflow_epl_resnet.parallel.recomputation_plan import mark_for_recomputation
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
