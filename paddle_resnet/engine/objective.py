"""The training loss, and the accuracies that are logged with it."""

import paddle
from paddle.nn.functional import log_softmax, one_hot

METRIC_NAMES = ("loss", "top1", "top5")
# On a CPU, log_softmax takes a time quadratic in the classes. Up to ImageNet's count that is
# little, and it keeps the rounding that the recipes' results were trained with.
_MAX_CLASSES_FOR_LOG_SOFTMAX = 1000


class Objective(paddle.nn.Layer):
    """The network and its loss as one layer, so that both compile into one static graph."""

    def __init__(self, network: paddle.nn.Layer, label_smoothing: float) -> None:
        super().__init__()
        self.network = network
        self.label_smoothing = label_smoothing

    def forward(
        self,
        data: paddle.Tensor,
        label: paddle.Tensor,
        second_label: paddle.Tensor | None = None,
        second_fraction: paddle.Tensor | None = None,
    ) -> tuple[paddle.Tensor, ...]:
        """Return the smoothed cross-entropy, and one tensor with the values of `METRIC_NAMES`.

        With mixup or CutMix, the `second_fraction` of each image belongs to its `second_label`.
        The accuracies count only the first label.
        """
        logits = self.network(data).astype("float32")
        classes = logits.shape[1]
        if classes <= _MAX_CLASSES_FOR_LOG_SOFTMAX:
            log_probs = log_softmax(logits)
        else:
            log_probs = logits - paddle.logsumexp(logits, 1, keepdim=True)

        label_log_prob = (log_probs * one_hot(label, classes)).sum(1, keepdim=True)
        target_log_prob = label_log_prob
        if second_label is not None and second_fraction is not None:
            second_log_prob = (log_probs * one_hot(second_label, classes)).sum(1)
            first_part = (1 - second_fraction) * label_log_prob[:, 0]
            target_log_prob = first_part + second_fraction * second_log_prob
        smoothing = self.label_smoothing
        # Label smoothing moves that share of the target evenly onto all classes.
        loss = -(1 - smoothing) * target_log_prob.mean() - smoothing * log_probs.mean()

        # A label is among the top k if fewer than k classes score higher.
        classes_above_label = (log_probs > label_log_prob).astype("float32").sum(1)
        top1 = (classes_above_label < 1).astype("float32").mean()
        top5 = (classes_above_label < 5).astype("float32").mean()
        return loss, paddle.stack([loss.detach(), top1, top5])
