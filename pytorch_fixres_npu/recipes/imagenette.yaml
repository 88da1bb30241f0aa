# ResNet-18 from scratch at 64 px, sized for two CPU cores.
dataset: imagenette
model: ResNet18
image_size: 64
epochs: 30
eval_interval: 5
repeats: 1
replicas: 1
batch_size: 64
lr: 0.05
schedule: cosine
warmup_epochs: 3
expected:
  kind: baseline
  metrics: {top1: 0.77}
  tolerance: 0.02
  source: stock PyTorch with the same settings
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
