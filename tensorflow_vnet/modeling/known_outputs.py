"""Carrying a trained last layer over to labels that were reordered, added to or thinned out.

The *parent* is the network that a warm start begins from. *Regions* are labels that may overlap.
They have a sigmoid each, and no output for the background.
"""

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.labels import Labels

Floats = NDArray[np.float32]

_NEW_LABEL_LOGIT = -3.0  # against the background's, so that a new label starts with 5% of it


def match_labels(parent: Labels, labels: Labels) -> dict[int, int]:
    """Return the parent's index of each foreground label that it knows, by the label's index.

    Labels are matched by name or synonym. If either side has only numbers for names, they are
    matched by their colours in the masks, or else by value.
    """
    are_unnamed = parent.are_unnamed or labels.are_unnamed
    have_colours = parent.colours and labels.colours

    def fold(name: str) -> str:
        return labels.synonyms.fold(parent.synonyms.find_label(name) or name)

    def list_keys(side: Labels) -> list[object]:
        if are_unnamed and have_colours:  # their values depend on which colours a task has
            return [dict(side.colours).get(value, value) for value in side.values]
        if are_unnamed:
            return list(side.members or [(value,) for value in side.values])
        return [fold(name) for name in side.names]

    parent_keys = list_keys(parent)
    keys = list_keys(labels)
    # A key that repeats on either side is of labels that were merged or split, and so are new.
    return {
        index: parent_keys.index(key)
        for index, key in enumerate(keys)
        if index and keys.count(key) == parent_keys[1:].count(key) == 1
    }


def list_new_outputs(parent: Labels, labels: Labels) -> list[int]:
    """Return the network's outputs for the labels that the parent does not know."""
    known = match_labels(parent, labels)
    outputs = enumerate(range(1, len(labels)), start=labels.first_foreground_output)
    return [output for output, label in outputs if label not in known]


def _carry(weights: Floats, parent: Labels, labels: Labels) -> Floats:
    """Rearrange the last axis of a kernel or a bias. A new label gets the background's weights."""
    if parent.are_regions:  # a sigmoid is a softmax against a background whose logit is 0
        weights = np.insert(weights, 0, 0, axis=-1)
    known = match_labels(parent, labels)
    carried = weights[..., [known.get(index, 0) for index in range(len(labels))]]
    if labels.are_regions:
        return carried[..., 1:] - carried[..., :1]
    return carried


def carry_last_layer(
    kernel: Floats, bias: Floats, parent: Labels, labels: Labels
) -> tuple[Floats, Floats]:
    """Return the kernel and the bias for `labels`, from those of the parent's last layer.

    A new label's logit starts below the background's everywhere. So it is predicted nowhere, and
    the known labels keep their masks.
    """
    new_bias = _carry(bias, parent, labels)
    new_bias[list_new_outputs(parent, labels)] += _NEW_LABEL_LOGIT
    return _carry(kernel, parent, labels), new_bias
