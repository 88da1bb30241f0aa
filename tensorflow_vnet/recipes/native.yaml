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
  metrics: {dice.Anterior: 0.8975, dice.Posterior: 0.8807}
  tolerance: 0.01
  source: nnU-Net's mean over all five folds, as given in MONAI's tutorials
  examples: {train: 208, val: 52}
