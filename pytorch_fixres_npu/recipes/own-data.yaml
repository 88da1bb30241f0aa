# Your own photos: two heads on a frozen backbone, fine-tuning where that pays, and calibration.
# With a budget, the backbone, epochs, sizes, frozen stages and augmentation follow from the data.
pretrained: auto
budget: 1
fit_classifier: true
freeze_bn: true  # the statistics of small batches of few classes would only add noise
crop_fraction: 1  # with --whole-picture false, the whole central square
label_smoothing: 0.1
weight_decay: 0.05
warmup_epochs: 1
adapt: true
optimizer: adamw
bn_weight_decay: false
schedule: cosine
repeats: 1
save_interval: 0
