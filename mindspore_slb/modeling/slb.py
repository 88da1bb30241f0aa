"""SLB as a transform of any network's convolutions: `create_slb("W1").apply(network)`.

SLB searches for each weight among a few levels from -1 to 1. The *hard* weight is the best level so
far, and the *soft* weight the mean of the levels that training sees. layers.py has the formulas.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Tensor, nn

from common.errors import UsageError
from mindspore_slb.config import FLOAT, QUANT_TYPES
from mindspore_slb.modeling import rounding
from mindspore_slb.modeling.initialisers import Initialiser, draw_normal_scores
from mindspore_slb.modeling.layers import (
    ActivationQuantiser,
    FixedConv2d,
    LatentConv2d,
    SearchingConv2d,
    SlbConv2d,
)
from mindspore_slb.modeling.parameters import assign, find_cells
from mindspore_slb.packed.structure import Arrays

_SCORES_STREAM = 3  # joins the seed, so that no other use of it draws the same numbers


@dataclass(frozen=True)
class Slb:
    """The algorithm with its settings. `create_slb` makes one."""

    quant_type: str
    seed: int = 0
    draw_scores: Initialiser = draw_normal_scores
    search: str = "scores"

    def apply(self, network: nn.Cell) -> Any:
        """Replace every `nn.Conv2d` by a searching one, in place, and return the network.

        The latent search starts at the network's weights, and the search by scores at random.
        """
        bits, has_a8 = QUANT_TYPES[self.quant_type]
        random = np.random.default_rng([_SCORES_STREAM, self.seed])

        def create_searching_conv(conv: nn.Conv2d) -> nn.Cell:
            if self.search == "latent":
                kernel = conv.weight.asnumpy()
                filters = kernel.reshape(len(kernel), -1)
                latent = rounding.locate_among_levels(filters, bits).reshape(kernel.shape)
                return LatentConv2d(conv, bits, latent, quantises_activations=has_a8)
            scores = self.draw_scores(random, (*conv.weight.shape, 2**bits))
            return SlbConv2d(conv, scores, quantises_activations=has_a8)

        return self._replace_convolutions(network, create_searching_conv)

    def apply_for_inference(self, network: nn.Cell) -> Any:
        """Like `apply`, but with no search. Load `hard_weights` or `soft_weights` into it."""
        has_a8 = QUANT_TYPES[self.quant_type].has_a8
        return self._replace_convolutions(
            network, lambda conv: FixedConv2d(conv, quantises_activations=has_a8)
        )

    def _replace_convolutions(
        self, network: nn.Cell, create_replacement: Callable[[nn.Conv2d], nn.Cell]
    ) -> nn.Cell:
        """Replace each nn.Conv2d in place, and return the network. A float one stays as it is."""
        if self.quant_type == FLOAT:
            return network
        root = nn.SequentialCell([network])  # so that a lone convolution has a parent too
        replacements: dict[int, nn.Cell] = {}  # by id: a convolution that is used twice stays one
        for _, parent in list(root.cells_and_names()):
            for name, child in list(parent._cells.items()):
                if not isinstance(child, nn.Conv2d):
                    continue
                if id(child) not in replacements:
                    replacements[id(child)] = create_replacement(child)
                _replace_child(parent, name, replacements[id(child)])
        if not replacements:
            raise UsageError("SLB quantises nn.Conv2d cells, and this network has none.")
        network = root[0]
        network.update_parameters_name()
        return network


def _replace_child(parent: nn.Cell, name: str, replacement: nn.Cell) -> None:
    """Put `replacement` in the place of the parent's cell of this name."""
    if isinstance(parent, nn.SequentialCell | nn.CellList):
        index = list(parent._cells).index(name)
        parent[index] = replacement
    else:
        setattr(parent, name, replacement)


def create_slb(
    quant_type: str,
    seed: int = 0,
    draw_scores: Initialiser = draw_normal_scores,
    search: str = "scores",
) -> Slb:
    """Return the algorithm for a type such as "W2" (2-bit weights) or "W2A8" (8-bit activations).

    `search` is "scores", as published, or "latent", which learns one number for each weight.
    """
    if quant_type not in QUANT_TYPES:
        raise UsageError(f"quant_type is one of {', '.join(QUANT_TYPES)}; not {quant_type!r}.")
    if search not in ("scores", "latent"):
        raise UsageError(f"search is scores or latent, not {search!r}.")
    return Slb(quant_type, seed, draw_scores, search)


def set_temperature(network: nn.Cell, temperature: float) -> None:
    """Set every layer's temperature. A higher one brings the soft weights nearer the hard ones."""
    for conv in find_cells(network, SearchingConv2d):
        assign(conv.temperature, np.array([temperature], np.float32))


def quantise_activations(network: nn.Cell, *, active: bool = True) -> None:
    """Switch the rounding of activations on or off, if the network has it."""
    for quantiser in find_cells(network, ActivationQuantiser):
        assign(quantiser.active, np.array([active], np.float32))


def start_search_at(network: nn.Cell, weights: Arrays) -> None:
    """Load `weights`, whose convolutions are on the levels, and start the search there."""
    for parameter in network.get_parameters():
        if parameter.name in weights:
            assign(parameter, weights[parameter.name])
    for conv in find_cells(network, SearchingConv2d):
        kernel = weights[conv.weight.name]
        last_index = conv.level_count - 1
        indices = np.rint((kernel + 1) * (last_index / 2))  # -1 is index 0, and 1 the last
        assign(conv.get_search_parameter(), conv.encode_indices(indices))


def end_search(network: nn.Cell) -> None:
    """Fix every convolution at its hard weights.

    Train on with a new optimiser and `ms.Model`, which then leave the convolutions alone.
    """
    for conv in find_cells(network, SearchingConv2d):
        assign(conv.weight, conv.compute_hard_weight())
        conv.get_search_parameter().requires_grad = False
        conv.has_ended = True


def hard_weights(network: nn.Cell) -> Arrays:
    """Return the parameters for inference, with each weight at its best level."""
    return _collect_weights(network, lambda conv: conv.compute_hard_weight())


def soft_weights(network: nn.Cell) -> Arrays:
    """Return the parameters for inference, with the softmax-weighted weights that training sees."""
    return _collect_weights(network, lambda conv: conv.compute_soft_weight())


def is_search_state(name: str) -> bool:
    """Return whether only the search needs the parameter of this name, and inference does not."""
    return name.rpartition(".")[2] in ("scores", "latent", "temperature")


def _collect_weights(
    network: nn.Cell, compute_weight: Callable[[SearchingConv2d], Tensor]
) -> Arrays:
    """Return a copy of the parameters that inference needs, by name.

    `compute_weight` gives the kernel of each convolution whose search has not ended.
    """
    tensors = {
        parameter.name: parameter
        for parameter in network.get_parameters()
        if not is_search_state(parameter.name)
    }
    for conv in find_cells(network, SearchingConv2d):
        if not conv.has_ended:
            tensors[conv.weight.name] = compute_weight(conv)
    return {name: tensor.asnumpy().copy() for name, tensor in tensors.items()}
