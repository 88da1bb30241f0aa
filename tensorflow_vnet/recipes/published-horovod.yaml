# NVIDIA's training on eight GPUs, with its unshuffled split and no clipping.
dataset: hippocampus
train_split: 0.9
shuffle_split: false
engine: horovod
nproc: 8
replicas: 8
epochs: 320
eval_interval: 40
batch_size: 2
base_lr: 1e-4
gradient_clipping: none
augment: true
expected:
  kind: published
  metrics: {soft_dice.Anterior: 0.8409}
  tolerance: 0.01
  source: NVIDIA, eight GPUs in FP32
  link: https://github.com/NVIDIA/DeepLearningExamples/tree/master/TensorFlow/Segmentation/VNet
  examples: {train: 234, val: 26}
  data: {train: d520d5761796f447, val: 652a72e3d2d325a1}
