# The recipe fast on Imagenette, held against the score of the recipe imagenette.
dataset: imagenette
replicas: 1
model: resnet10t
start_size: 40
image_size: 72
epochs: 5
min_steps: 200
eval_interval: 5
batch_size: 128
optimizer: muon
lr: 0.1
momentum: 0.8
weight_decay: 0
schedule: triangle
label_smoothing: 0.2
fit_temperature: true
crop_scale: [0.36, 1]
crop_fraction: 0.875
interpolation: bilinear
jitter: 0
repeats: 1
cache: true
save_interval: 0
cache_size: 160
expected:
  kind: baseline
  metrics: {top1: 0.77}
  tolerance: 0
  source: the figure of the `imagenette` recipe
  examples: {train: 5000, val: 2000}
  data: {train: f7cd3fcaaee2fc95, val: 64bd92ec8517bcb9}
