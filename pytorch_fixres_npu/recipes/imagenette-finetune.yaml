# The imagenette run, adapted to twice its size. The data is that run's.
stage: finetune
checkpoint: runs/imagenette
model: ResNet18
image_size: 128
sizes: [64, 96, 128]
epochs: 3
replicas: 1
batch_size: 64
lr: 0.004
expected:
  kind: baseline
  metrics: {top1: 0.755}
  tolerance: 0.02
  source: stock PyTorch with the same settings
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
