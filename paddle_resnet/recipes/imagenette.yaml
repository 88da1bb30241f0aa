# ResNet-18 from scratch at 64 px, sized for two CPU cores.
dataset: imagenette
model: ResNet18
image_shape: 3,64,64
epochs: 15
replicas: 2
batch_size: 32
lr: 0.025
warmup_epochs: 2
momentum: 0.9
weight_decay: 5e-4
crop_scale: 0.35,1
save_interval: 0
expected:
  kind: baseline
  metrics: {top1: 0.71}
  tolerance: 0.03
  source: stock PyTorch with the same network, size and epochs
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
