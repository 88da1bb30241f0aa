# The demo's second stage: at twice the size the network errs, until it is fine-tuned.
stage: finetune
checkpoint: runs/demo
image_size: 64
sizes: [32, 48, 64, 80]
epochs: 4
replicas: 2
batch_size: 16
lr: 0.2
schedule: cosine
save_interval: 0
