# Your own photos: fine-tune ImageNet's ResNet-18 in float, then search low-bit weights from it.
# With a budget, the epochs, crops, frozen stages and batch size follow from the data.
pretrained: auto
budget: 1
quant_type: W2
search: latent
distill: true
optimizer: AdamW
weight_decay: 0
schedule: cosine
warmup_epochs: 0.5
freeze_bn: true  # in float; the statistics of small batches of few classes would only add noise
recalibrate_bn: true  # after the search
act_quant_delay: 0
save_checkpoint: false
