"""The training losses: smoothed cross-entropy, and distillation from a float network."""

from typing import Any

import mindspore as ms
from mindspore import Tensor, nn, ops

_MIN_VARIANCE = 1e-6  # for a stage whose outputs are all equal


class SmoothedCrossEntropy(nn.LossBase):
    """The wrong classes share `smoothing` evenly, and the right one keeps the rest."""

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self.smoothing = smoothing
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, logits: Tensor, labels: Tensor) -> Any:
        """Return the mean loss. `labels` are class indices, or else a row of probabilities each."""
        if labels.ndim == 2:  # a teacher's probabilities, which are smooth already
            return self.cross_entropy(logits, labels)
        classes = logits.shape[1]
        on_value = Tensor(1 - self.smoothing, ms.float32)
        off_value = Tensor(self.smoothing / (classes - 1), ms.float32)
        targets = ops.one_hot(labels, classes, on_value, off_value)
        return self.cross_entropy(logits, targets)


class Distillation(nn.Cell):
    """The loss of a student ResNet under a teacher of the same architecture.

    It is the mean of the labels' loss and the cross-entropy with the teacher's probabilities, plus
    each stage's mean squared error over the variance of the teacher's outputs there. A few logits
    say little about an image; the stages' outputs tell every layer what to give.
    """

    def __init__(self, student: Any, teacher: Any, label_loss: nn.Cell) -> None:
        super().__init__(auto_prefix=False)
        self.student = student
        self.teacher = teacher
        self.label_loss = label_loss
        self.cross_entropy = nn.SoftmaxCrossEntropyWithLogits(reduction="mean")

    def construct(self, images: Tensor, labels: Tensor) -> Any:
        student_stages = self.student.run_stages(images)
        teacher_stages = self.teacher.run_stages(images)
        logits = self.student.classify(student_stages[-1])
        teacher_logits = self.teacher.classify(teacher_stages[-1])
        probabilities = ops.stop_gradient(ops.softmax(teacher_logits))
        loss = (self.label_loss(logits, labels) + self.cross_entropy(logits, probabilities)) / 2
        for index in range(len(student_stages)):
            target = ops.stop_gradient(teacher_stages[index]).reshape(-1)
            variance = ops.square(target).mean() - ops.square(target.mean())
            squared_error = ops.square(student_stages[index].reshape(-1) - target).mean()
            loss += squared_error / (variance + _MIN_VARIANCE)
        return loss
