# The fast recipe on two Horovod ranks.
dataset: hippocampus
train_split: 0.9
shuffle_split: false
engine: horovod
nproc: 2
replicas: 2
epochs: 8
batch_size: 2
loss: dice_ce
optimizer: adamw
base_lr: 2e-3
weight_decay: 0.05
schedule: cosine
lr_warmup_steps: 50
gradient_clipping: none
bn_decay: 0.9
augment: true
flip_axes: [x]
mirror: true
expected:
  kind: baseline
  metrics: {soft_dice.Anterior: 0.8409}
  tolerance: 0.0009
  source: NVIDIA's score with its own recipe, on 8 GPUs in 320 epochs
  link: https://github.com/NVIDIA/DeepLearningExamples/tree/master/TensorFlow/Segmentation/VNet
  examples: {train: 234, val: 26}
  data: {train: d520d5761796f447, val: 652a72e3d2d325a1}
