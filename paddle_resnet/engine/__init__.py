"""The training step, the optimiser, evaluation and checkpoints."""
