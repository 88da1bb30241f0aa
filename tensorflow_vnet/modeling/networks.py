"""Which network a configuration asks for, and in which precision it computes."""

import tensorflow as tf

from common import machine
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.modeling.light_vnet import LightVNet
from tensorflow_vnet.modeling.vnet import VNet

Network = VNet | LightVNet


def build_network(config: Config, channels: int, labels: Labels) -> Network:
    """Return a new network: the light V-Net for patches, and else NVIDIA's for whole scans."""
    if config.uses_patches:
        return LightVNet(config, channels, labels)
    return VNet(config, channels, labels.outputs)


def choose_dtype(config: Config) -> tf.DType:
    """Return the type to compute in. Patches default to bfloat16 on a CPU that has it."""
    if config.use_amp:
        return tf.float16
    if config.bfloat16 is not None:
        return tf.bfloat16 if config.bfloat16 else tf.float32
    is_bfloat16_cpu = machine.cpu_has("avx512_bf16") and not tf.config.get_visible_devices("GPU")
    return tf.bfloat16 if config.uses_patches and is_bfloat16_cpu else tf.float32
