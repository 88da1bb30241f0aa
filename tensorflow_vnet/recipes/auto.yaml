# For any task: a plan from the data gives the spacing, patches, network and schedule.
fit: patch
fold: 0
loss: batch_dice_ce
optimizer: muon
base_lr: 3e-3
weight_decay: 0.05
schedule: cosine
lr_warmup_steps: 30
bn_decay: 0.97
augment: true
log_every: 50
