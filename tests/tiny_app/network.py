"""Softmax regression on an image's pixels, trained by SGD with momentum."""

import hashlib
import io

import numpy as np

WEIGHTS_FILE = "network.weights"
CHANNELS = 3


class Network:
    def __init__(self, weights, velocities=None):
        self.weights = weights
        self.velocities = velocities or {name: np.zeros_like(w) for name, w in weights.items()}

    @classmethod
    def create(cls, side, classes, seed):
        kernel = np.random.default_rng(seed).normal(0, 0.001, (side, side, CHANNELS, classes))
        return cls({"kernel": kernel, "bias": np.zeros(classes)})

    @classmethod
    def load(cls, file):
        with np.load(file) as arrays:
            weights = {name: arrays[name] for name in ("kernel", "bias")}
            return cls(weights, {name: arrays[f"{name}_velocity"] for name in weights})

    def save(self, folder):
        velocities = {f"{name}_velocity": values for name, values in self.velocities.items()}
        content = io.BytesIO()
        np.savez(content, **self.weights, **velocities)
        (folder / WEIGHTS_FILE).write_bytes(content.getvalue())

    def digest(self):
        return hashlib.sha256(b"".join(w.tobytes() for w in self.weights.values())).hexdigest()

    def logits(self, inputs):
        return np.tensordot(inputs, self.weights["kernel"], 3) + self.weights["bias"]

    def differentiate(self, inputs, labels):
        """Return a batch's mean cross-entropy, and its gradient by each weight."""
        logits = self.logits(inputs)
        exponentials = np.exp(logits - logits.max(axis=1, keepdims=True))
        probabilities = exponentials / exponentials.sum(axis=1, keepdims=True)
        targets = np.eye(logits.shape[1])[labels]
        loss = -np.log(probabilities[targets == 1]).mean()
        errors = (probabilities - targets) / len(labels)
        return loss, {"kernel": np.tensordot(inputs, errors, (0, 0)), "bias": errors.sum(axis=0)}

    def update(self, gradients, lr, momentum):
        for name, gradient in gradients.items():
            self.velocities[name] = momentum * self.velocities[name] + gradient
            self.weights[name] = self.weights[name] - lr * self.velocities[name]
