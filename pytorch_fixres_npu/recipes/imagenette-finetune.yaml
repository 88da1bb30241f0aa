# The imagenette run, adapted to twice its size. The data is that run's.
stage: finetune
checkpoint: runs/imagenette
architecture: ResNet18
input_size: 128
sizes: [64, 96, 128]
epochs: 3
replicas: 1
batch_size: 64
learning_rate: 0.004
expected:
  metrics: {top1: 0.755}
  tolerance: 0.02
  source: stock PyTorch with the same settings, on 500 + 200 images of each class
  examples: {train: 5000, val: 2000}
