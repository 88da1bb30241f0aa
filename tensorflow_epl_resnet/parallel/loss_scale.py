"""AMP's loss scale, and the count of the steps that overflowed."""

import tensorflow as tf

_FIRST_DYNAMIC_SCALE, _CLEAN_STEPS_TO_DOUBLE = 2.0**15, 2000


class LossScale:
    def __init__(self, setting: float | str) -> None:
        self.is_dynamic = setting == "dynamic"
        self.scale = tf.Variable(_FIRST_DYNAMIC_SCALE if self.is_dynamic else float(setting))
        self.clean_steps, self.skipped_steps = (tf.Variable(0, dtype=tf.int64) for _ in range(2))

    def update(self, is_finite: tf.Tensor) -> None:
        self.skipped_steps.assign_add(tf.cast(~is_finite, tf.int64))
        if not self.is_dynamic:
            return
        clean = (self.clean_steps + 1) * tf.cast(is_finite, tf.int64)
        raised = tf.where(clean == _CLEAN_STEPS_TO_DOUBLE, self.scale * 2, self.scale)
        self.scale.assign(tf.where(is_finite, raised, tf.maximum(self.scale / 2, 1.0)))
        self.clean_steps.assign(clean % _CLEAN_STEPS_TO_DOUBLE)
