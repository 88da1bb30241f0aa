"""AMP's loss scale, and the count of the steps that overflowed."""

import tensorflow as tf

_INITIAL_DYNAMIC_SCALE = 2.0**15
_CLEAN_STEPS_TO_DOUBLE = 2000


class LossScale:
    """`setting` is a fixed scale, or "dynamic"."""

    def __init__(self, setting: float | str) -> None:
        self.is_dynamic = setting == "dynamic"
        self.scale = tf.Variable(_INITIAL_DYNAMIC_SCALE if self.is_dynamic else float(setting))
        self.clean_steps = tf.Variable(0, dtype=tf.int64)  # since the last overflow or doubling
        self.skipped_steps = tf.Variable(0, dtype=tf.int64)

    def update(self, is_finite: tf.Tensor) -> None:
        """Count a step, and adjust a dynamic scale. `is_finite` is false if the step overflowed.

        A dynamic scale halves after an overflow, and doubles after many steps without one.
        """
        self.skipped_steps.assign_add(tf.cast(~is_finite, tf.int64))
        if not self.is_dynamic:
            return
        clean_steps = tf.where(is_finite, self.clean_steps + 1, tf.constant(0, tf.int64))
        should_double = clean_steps == _CLEAN_STEPS_TO_DOUBLE
        scale_if_finite = tf.where(should_double, self.scale * 2, self.scale)
        scale_after_overflow = tf.maximum(self.scale / 2, 1.0)
        self.scale.assign(tf.where(is_finite, scale_if_finite, scale_after_overflow))
        self.clean_steps.assign(clean_steps % _CLEAN_STEPS_TO_DOUBLE)  # back to 0 after a doubling
