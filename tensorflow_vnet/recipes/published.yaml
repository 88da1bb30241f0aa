# NVIDIA's training on one GPU, with its unshuffled split and no clipping.
dataset: hippocampus
train_split: 0.9
shuffle_split: false
epochs: 80
eval_interval: 5
batch_size: 2
base_lr: 1e-4
gradient_clipping: none
augment: true
expected:
  metrics: {soft_dice.Anterior: 0.8537}
  tolerance: 0.01
  source: NVIDIA/DeepLearningExamples, TensorFlow/Segmentation/VNet, README, one GPU in FP32
  examples: {train: 234, val: 26}
