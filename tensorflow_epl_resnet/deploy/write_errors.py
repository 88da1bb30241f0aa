"""Reading TensorFlow's errors about files."""

import tensorflow as tf


def extract_cause(error: tf.errors.OpError) -> str:
    """Return the system's reason from a message like `PATH; No space left on device [Op:Save]`."""
    after_path = error.message.rpartition("; ")[2]
    return str(after_path.partition(" [")[0])
