# The published ResNet-50 at 224 px, on eight devices. Fewer accumulate gradients.
architecture: ResNet50
input_size: 224
resize: height
epochs: 120
replicas: 8
batch_size: 64
learning_rate: 0.02
expected:
  metrics: {top1: 0.770}
  tolerance: 0.003
  source: facebookresearch/FixRes, README, ResNet-50 before fine-tuning
  examples: {train: 1281167, val: 50000}
