dataset: sample
epochs: 2
