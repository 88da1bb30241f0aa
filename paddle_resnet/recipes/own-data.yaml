# Your own photos: a linear probe on ImageNet's features, then fine-tuning.
# With a budget, the epochs, frozen stages, crops, flips and optimiser's settings follow from the data.
pretrained: auto
budget: 1
fit_classifier: true
freeze_bn: true  # the statistics of small batches of few classes would only add noise
label_smoothing: 0.1
weight_decay: 0.05
warmup_epochs: 1
optimizer: AdamW
image_shape: 3,224,224
resize_short: 224  # with --whole-picture false, the whole central square
save_interval: 0
