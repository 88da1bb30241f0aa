# ResNet-18 from scratch at 64 px, sized for two CPU cores.
dataset: imagenette
model: resnet18
image_size: 64
epochs: 15
replicas: 2
batch_size: 32
optimizer: sgd
lr: 0.05
schedule: cosine
warmup_epochs: 2
weight_decay: 5e-3  # not amplified by the momentum, so like an L2 term of 5e-4
crop_scale: 0.35,1
expected:
  kind: baseline
  metrics: {top1: 0.71}
  tolerance: 0.05
  source: stock PyTorch with torchvision's ResNet-18
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
