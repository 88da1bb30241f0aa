# A narrow V-Net on the generated sample.
dataset: sample
train_split: 0.8
input_shape: [24, 32, 24]
downscale_blocks: [1, 1]
upscale_blocks: [1]
base_width: 8
epochs: 10
loss: dice_ce
optimizer: adamw
base_lr: 1e-2
schedule: cosine
bn_decay: 0.9
augment: true
