"""Finding a MindSpore network's cells and parameters, and setting their values."""

from collections.abc import Sequence
from typing import Any

from mindspore import Parameter, Tensor, nn, ops

from common.errors import UsageError
from mindspore_slb.packed.structure import Arrays


def find_cells(network: nn.Cell, cell_type: type) -> list[Any]:
    return [cell for _, cell in network.cells_and_names() if isinstance(cell, cell_type)]


def is_bn_statistic(name: str) -> bool:
    return name.endswith(("moving_mean", "moving_variance"))


def is_activation_range(name: str) -> bool:
    return name.endswith(("minimum", "maximum"))


def find_running_statistics(network: nn.Cell) -> list[Parameter]:
    """Return the parameters that follow the batches: BN's statistics and the activation ranges."""
    return [
        parameter
        for parameter in network.get_parameters()
        if is_bn_statistic(parameter.name) or is_activation_range(parameter.name)
    ]


def read_parameters(network: nn.Cell) -> Arrays:
    """Return all parameters as NumPy arrays, which may share their memory."""
    return {parameter.name: parameter.asnumpy() for parameter in network.get_parameters()}


def assign(parameter: Parameter, values: Any) -> None:
    """Set a parameter's values in place.

    MindSpore's `set_data` will not do: after it, a compiled graph with branches keeps the old
    values.
    """
    ops.assign(parameter, Tensor(values))


def pack(parameters: Sequence[Parameter]) -> Tensor:
    """Return a copy of some one-dimensional parameters as one vector, on their device."""
    return ops.concat(parameters)


def unpack_into(vector: Tensor, parameters: Sequence[Parameter]) -> None:
    """Undo `pack`: set the parameters in place, from a vector on their device."""
    sizes = [parameter.size for parameter in parameters]
    for parameter, values in zip(parameters, ops.split(vector, sizes), strict=True):
        ops.assign(parameter, values)


def load_parameters(network: nn.Cell, arrays: Arrays, *, strict: bool = True) -> None:
    """Set each parameter that `arrays` names. With `strict`, none may be missing."""
    for parameter in network.get_parameters():
        values = arrays.get(parameter.name)
        if values is None and not strict:
            continue
        if values is None or values.shape != parameter.shape:
            raise UsageError(
                f"the weights have no {parameter.name} of shape {parameter.shape}. "
                "Give a checkpoint or a packed file that this app wrote."
            )
        assign(parameter, values)
