"""Input as the reference's users have it, and networks to test on."""

import numpy as np

USERS_FILE = """\
# Builtin Configurations
enable_modelarts: False
data_url: ""
run_distribute: False
data_path: "/cache/data"
output_path: "/cache/train"
load_path: "/cache/checkpoint_path/"
device_target: "GPU"
checkpoint_path: "./checkpoint/"
checkpoint_file_path: ""

optimizer: "Momentum"
class_num: 10
batch_size: 32
loss_scale: 1024
weight_decay: 0.0001
epoch_size: 100
save_checkpoint: True
save_checkpoint_epochs: 5
use_label_smooth: True
lars_epsilon: 0.0
comp_algo: "SLB"
quant_type: "W1"
net_name: "resnet18"
dataset: "cifar10"
device_num: 1
pre_trained: ""
filter_weight: False
mode_name: "GRAPH"
boost_mode: "O0"
conv_init: "XavierUniform"
train_image_size: 224
eval_image_size: 224
all_reduce_fusion_config:
    - 2
    - 115
has_trained_epoch: 0
has_trained_step: 0
width: 224
height: 224
file_name: "resnet18"
file_format: "MINDIR"

---
enable_modelarts: "Whether to train in the cloud"
batch_size: "Images in a batch"
"""


def write_cifar(path, count):
    records = np.random.default_rng(count).integers(256, size=(count, 3073), dtype=np.uint8)
    records[:, 0] = np.arange(count) % 10
    path.parent.mkdir(parents=True, exist_ok=True)
    records.tofile(path)


def smooth_images(count, side):
    """Neighbouring pixels are alike, as in real images."""
    coarse = np.random.default_rng(side).standard_normal((count, 3, 4, 4), np.float32)
    return coarse.repeat(side // 4, 2).repeat(side // 4, 3)


def float_weights(name="resnet8", classes=4):
    """A random network in which every parameter and statistic counts."""
    from mindspore_slb.modeling import resnet

    random = np.random.default_rng(0)
    weights = {}
    for key, parameter in resnet.ResNet(name, classes).parameters_dict().items():
        values = random.standard_normal(parameter.shape, np.float32)
        if key.endswith(("gamma", "variance")):
            values = 1 + 0.2 * np.tanh(values)
        else:
            values *= values[0].size ** -0.5 if values.ndim > 1 else 0.1
        weights[key] = values
    return weights
