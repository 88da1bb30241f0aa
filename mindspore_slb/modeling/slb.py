"""SLB as a transform of any network's convolutions: `create_slb("W1").apply(network)`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from mindspore import Parameter, Tensor, nn, ops
from numpy.typing import NDArray

from common.errors import UsageError
from mindspore_slb.config import FLOAT, QUANT_TYPES
from mindspore_slb.modeling import rounding
from mindspore_slb.modeling.layers import (
    ActivationQuantiser,
    FixedConv2d,
    LatentConv2d,
    SearchingConv2d,
    SlbConv2d,
)
from mindspore_slb.modeling.quant_types import Arrays

Initialiser = Callable[[np.random.Generator, tuple[int, ...]], NDArray[np.float32]]


def normal_scores(random: np.random.Generator, shape: tuple[int, ...]) -> NDArray[np.float32]:
    scores = random.standard_normal(shape, dtype=np.float32)
    scores *= math.sqrt(2 * shape[1] / math.prod(shape))
    return scores


@dataclass(frozen=True)
class Slb:
    quant_type: str
    seed: int = 0
    draw_scores: Initialiser = normal_scores
    search: str = "scores"

    def apply(self, network: nn.Cell) -> Any:
        """Replace every `nn.Conv2d`, in place. Only the latent search starts at its weights."""
        bits, activations = QUANT_TYPES[self.quant_type]
        random = np.random.default_rng([3, self.seed])

        def searching(conv: nn.Conv2d) -> nn.Cell:
            if self.search == "latent":
                weight = conv.weight.asnumpy()
                latent = rounding.places(weight.reshape(len(weight), -1), bits)
                return LatentConv2d(conv, activations, bits, latent.reshape(weight.shape))
            scores = self.draw_scores(random, (*conv.weight.shape, 2**bits))
            return SlbConv2d(conv, activations, scores)

        return self._replace(network, searching)

    def apply_for_inference(self, network: nn.Cell) -> Any:
        """The same network without scores, to be given `hard_weights` or `soft_weights`."""
        activations = QUANT_TYPES[self.quant_type].activations
        return self._replace(network, lambda conv: FixedConv2d(conv, activations))

    def _replace(self, network: nn.Cell, make: Callable[[nn.Conv2d], nn.Cell]) -> nn.Cell:
        if self.quant_type == FLOAT:
            return network
        holder = nn.SequentialCell([network])  # so that a lone convolution has a parent too
        made: dict[int, nn.Cell] = {}  # a convolution that is used twice stays one
        for _, parent in list(holder.cells_and_names()):
            for name, child in list(parent._cells.items()):
                if not isinstance(child, nn.Conv2d):
                    continue
                if id(child) not in made:
                    made[id(child)] = make(child)
                if isinstance(parent, nn.SequentialCell | nn.CellList):
                    parent[list(parent._cells).index(name)] = made[id(child)]
                else:
                    setattr(parent, name, made[id(child)])
        if not made:
            raise UsageError("SLB quantises nn.Conv2d cells, and this network has none.")
        holder[0].update_parameters_name()
        return holder[0]


def create_slb(
    quant_type: str, seed: int = 0, draw_scores: Initialiser = normal_scores, search: str = "scores"
) -> Slb:
    if quant_type not in QUANT_TYPES:
        raise UsageError(f"quant_type is one of {', '.join(QUANT_TYPES)}; not {quant_type!r}.")
    if search not in ("scores", "latent"):
        raise UsageError(f"search is scores or latent, not {search!r}.")
    return Slb(quant_type, seed, draw_scores, search)


def assign(parameter: Parameter, values: Any) -> None:
    """Assign in place: after `set_data`, a compiled graph with branches keeps the old values."""
    ops.assign(parameter, Tensor(values))


def cells_of(network: nn.Cell, kind: type) -> list[Any]:
    return [cell for _, cell in network.cells_and_names() if isinstance(cell, kind)]


def set_temperature(network: nn.Cell, temperature: float) -> None:
    for conv in cells_of(network, SearchingConv2d):
        assign(conv.temperature, np.array([temperature], np.float32))


def quantise_activations(network: nn.Cell, active: bool = True) -> None:
    for quantiser in cells_of(network, ActivationQuantiser):
        assign(quantiser.active, np.array([active], np.float32))


def start_search_at(network: nn.Cell, weights: Arrays) -> None:
    """Take the parameters that `weights` names. Its convolutions' weights are from -1 to 1."""
    for parameter in network.get_parameters():
        if parameter.name in weights:
            assign(parameter, weights[parameter.name])
    for conv in cells_of(network, SearchingConv2d):
        indices = np.rint((weights[conv.weight.name] + 1) * ((conv.count - 1) / 2))
        assign(conv.searched(), conv.state_at(indices))


def end_search(network: nn.Cell) -> None:
    """Set the end flag. Train on with a new optimiser and `ms.Model`, which skip the scores."""
    for conv in cells_of(network, SearchingConv2d):
        assign(conv.weight, conv.hard_weight())
        conv.searched().requires_grad, conv.has_ended = False, True


def hard_weights(network: nn.Cell) -> Arrays:
    """The parameters of the network for inference: each weight at its best level."""
    return _weights(network, lambda conv: conv.hard_weight())


def soft_weights(network: nn.Cell) -> Arrays:
    """Return the parameters for inference with the softmax-weighted weights that training sees."""
    return _weights(network, lambda conv: conv.soft_weight())


def is_search_state(name: str) -> bool:
    return name.rpartition(".")[2] in ("scores", "latent", "temperature")


def _weights(network: nn.Cell, weight_of: Callable[[SearchingConv2d], Tensor]) -> Arrays:
    values = {p.name: p for p in network.get_parameters() if not is_search_state(p.name)}
    for conv in cells_of(network, SearchingConv2d):
        if not conv.has_ended:
            values[conv.weight.name] = weight_of(conv)
    return {name: tensor.asnumpy().copy() for name, tensor in values.items()}
