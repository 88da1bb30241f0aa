# The imagenette run, pruned to 2:4 and trained back.
dataset: imagenette
checkpoint: runs/imagenette
model: ResNet18
image_shape: 3,64,64
asp: true
prune_model: true
epochs: 3
replicas: 2
batch_size: 32
lr: 0.005
warmup_epochs: 0
momentum: 0.9
weight_decay: 5e-4
crop_scale: 0.35,1
save_interval: 0
expected:
  kind: baseline
  metrics: {top1: 0.738}
  tolerance: 0.02
  source: the dense imagenette run
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
