"""Cutting a model into the stages of a pipeline: where its scopes say, or by cost."""

import inspect
import itertools
from collections.abc import Sequence
from typing import Any

import keras

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import blocks
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.env import Env, Strategy, made_under
from tensorflow_epl_resnet.parallel.pipelines import costs
from tensorflow_epl_resnet.parallel.pipelines.parts import Part


def _scopes(layer: Any) -> set[Strategy]:
    """The stages' scopes in which the weights of a layer and of those inside it were made."""
    layers = layer._flatten_layers() if isinstance(layer, keras.layers.Layer) else ()
    found = (made_under.get(own) for own in layers if own._trainable_variables)
    return {scope for scope in found if scope and scope.is_stage}


def count(model: Any, loss: Any) -> int:
    """Return the number of stages that the keys or the scopes ask for."""
    config, scoped = Env.get().config, max(1, len(_scopes(model) | _scopes(loss)))
    wanted = int(config["pipeline.num_stages"])
    if config["auto.auto_parallel"] and scoped > 1:
        raise UsageError("auto.auto_parallel cuts the model itself. Make it under one scope.")
    if not config["auto.auto_parallel"] and wanted not in (1, scoped):
        raise UsageError("pipeline.num_stages has no effect without auto.auto_parallel.")
    return max(wanted, scoped)


def _as_graph(model: Any, input_shape: Sequence[int] | None) -> Any:
    """Return a functional model of the same layers."""
    functional = getattr(model, "_functional", None) or model  # that of a Sequential
    if hasattr(functional, "_nodes_by_depth"):
        return functional
    try:
        inputs = keras.Input(input_shape or model.get_build_config()["input_shape"][1:])
        has_mode = "training" in inspect.signature(model.call).parameters
        graph = keras.Model(inputs, model.call(inputs, **{"training": True} if has_mode else {}))
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{model.name} cannot be cut into stages. Make it a functional or sequential model, "
            "or let its call use only layers and keras.ops, and give the Trainer its input_shape."
        ) from error
    if set(map(id, graph.trainable_weights)) != set(map(id, model.trainable_weights)):
        raise UsageError(f"{model.name} has weights outside its layers, so it cannot have stages.")
    return graph


def _by_scopes(nodes: list[Any], scopes: list[Strategy]) -> list[int]:
    """A call runs in its scope's stage, but never before its inputs."""
    stage_of: dict[int, int] = {}
    for node in nodes:
        if len(own := _scopes(node.operation)) > 1:
            raise UsageError(
                f"{node.operation.name} spans stages. Give the model its parts instead."
            )
        earlier = (stage_of.get(id(tensor), 0) for tensor in node.input_tensors)
        stage_of |= dict.fromkeys(
            map(id, node.outputs), max([0, *earlier, *map(scopes.index, own)])
        )
    return [stage_of[id(node.outputs[0])] for node in nodes]


def _by_cost(graph: Any, nodes: list[Any], loss: Any, stages: int) -> list[int]:
    """Cut only where one tensor passes, and so that each stage has weights."""
    narrow, sums, pieces, has_weights = set(map(id, blocks.narrow_tensors(graph))), [0], [], False
    last = max(index for index, node in enumerate(nodes) if costs.of_weights(node.operation))
    for index, node in enumerate(nodes):
        pieces.append(len(sums) - 1)
        sums[-1] += costs.of_node(node)
        has_weights |= bool(costs.of_weights(node.operation))
        if has_weights and index < last and id(node.outputs[0]) in narrow:
            sums.append(0)
            has_weights = False
    if len(sums) < stages:
        raise UsageError(
            f"pipeline.num_stages is {stages}, and the model has {len(sums)} trained parts."
        )
    sums[-1] += costs.of_weights(loss)
    stage_of = costs.balanced(sums, stages)
    return [stage_of[piece] for piece in pieces]


def cut(model: Any, loss: Any, stages: int, input_shape: Sequence[int] | None = None) -> list[Part]:
    graph = _as_graph(model, input_shape)
    nodes = [node for node in blocks.nodes_of(graph) if not node.is_input]
    scopes = sorted(_scopes(model) | _scopes(loss), key=lambda scope: scope.number)
    numbers = _by_scopes(nodes, scopes) if scopes[1:] else _by_cost(graph, nodes, loss, stages)
    parts = Part(nodes, graph.inputs, graph.output).cut(numbers, stages)
    held = [[id(v) for v in part.trainable_weights] for part in parts]
    if len(set(itertools.chain(*held))) < sum(map(len, held)):
        raise UsageError("two stages share a weight. Put its uses into one stage.")
    for index, own in enumerate(held[: -1 if isinstance(loss, Classifier) else None]):
        if not own:
            name = scopes[index].name or f"stage {index}"
            raise UsageError(
                f"{name} has no weights to train. Make the scopes in the model's order."
            )
    return parts
