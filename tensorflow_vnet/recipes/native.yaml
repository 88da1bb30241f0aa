# The fast recipe at each scan's own resolution, on nnU-Net's first fold.
dataset: hippocampus
fold: 0
fit: pad
input_shape: [48, 64, 48]
epochs: 15
eval_interval: 5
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
  metrics: {dice.Anterior: 0.8936, dice.Posterior: 0.875}
  tolerance: 0.01
  source: a separate implementation with the same settings, on the same fold
  examples: {train: 208, val: 52}
  data: {train: ef11a48be0a796db, val: 9c9120ed3602fc5f}
