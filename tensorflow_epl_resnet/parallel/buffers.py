"""Packing many tensors into one flat buffer and back, so that one collective carries them all."""

import math
from collections.abc import Sequence
from typing import Any

import tensorflow as tf


def count_elements(variables: Sequence[Any]) -> list[int]:
    """Return the number of elements of each variable."""
    return [math.prod(variable.shape) for variable in variables]


def pack(tensors: Sequence[tf.Tensor], padded_length: int | None = None) -> tf.Tensor:
    """Join the tensors into one vector. With `padded_length`, zeros follow up to that length."""
    vectors = [tf.reshape(tensor, [-1]) for tensor in tensors]
    if padded_length is not None:
        length = sum(vector.shape[0] for vector in vectors)
        vectors.append(tf.zeros(padded_length - length))
    return tf.concat(vectors, 0)


def unpack(buffer: tf.Tensor, like: Sequence[Any]) -> list[tf.Tensor]:
    """Undo `pack`: return tensors of the shapes of those in `like`, and drop any padding."""
    *vectors, _padding = tf.split(buffer, [*count_elements(like), -1])
    return [tf.reshape(vector, tensor.shape) for vector, tensor in zip(vectors, like, strict=True)]


def unpack_into(buffer: tf.Tensor, variables: Sequence[Any]) -> None:
    """Assign a packed buffer's values to the variables."""
    for variable, value in zip(variables, unpack(buffer, variables), strict=True):
        variable.assign(value)
