"""Cutting a model into the stages of a pipeline: where its scopes say, or by cost.

A scope is a `replicate(1)` strategy under which layers were made. A node is one call of a layer.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import keras

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import keras_graph
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.env import Env, Strategy, strategy_of_layer
from tensorflow_epl_resnet.parallel.pipelines import costs
from tensorflow_epl_resnet.parallel.pipelines.parts import Part


def count_stages(model: Any, loss: Any) -> int:
    """Return the number of the pipeline's stages, which is 1 without a pipeline.

    With the key auto.auto_parallel, pipeline.num_stages gives it. Otherwise it is the number of
    scopes under which the model and the `loss` layer were made.
    """
    config = Env.get().config
    count_by_scopes = max(1, len(_find_scopes(model) | _find_scopes(loss)))
    count_by_key = int(config["pipeline.num_stages"])
    if config["auto.auto_parallel"]:
        if count_by_scopes > 1:
            raise UsageError("auto.auto_parallel cuts the model itself. Make it under one scope.")
        return count_by_key
    if count_by_key not in (1, count_by_scopes):
        raise UsageError("pipeline.num_stages has no effect without auto.auto_parallel.")
    return count_by_scopes


def cut_into_stages(
    model: Any, loss: Any, stage_count: int, input_shape: Sequence[int] | None = None
) -> list[Part]:
    """Return the model as `stage_count` layers that run one after another.

    It is cut at its scopes if it has several, and otherwise into stages of about equal cost. The
    `loss` belongs to the last stage. `input_shape`, of one example, helps to trace a subclassed
    model.
    """
    graph = keras_graph.find_functional_model(model)
    if graph is None:
        graph = _trace_subclassed_model(model, input_shape)
    nodes = [node for node in keras_graph.list_nodes(graph) if not node.is_input]
    scopes = sorted(
        _find_scopes(model) | _find_scopes(loss), key=lambda scope: scope.creation_index
    )
    if len(scopes) > 1:
        stage_of_node = _assign_stages_by_scope(nodes, scopes)
    else:
        stage_of_node = _assign_stages_by_cost(graph, nodes, loss, stage_count)
    stages = Part(nodes, graph.inputs, graph.output).cut(stage_of_node, stage_count)
    _check_weights(stages, loss, scopes)
    return stages


def _find_scopes(layer: Any) -> set[Strategy]:
    """Return the scopes of a layer and its sublayers, counting only those with weights to train."""
    if not isinstance(layer, keras.layers.Layer):
        return set()
    scopes = set()
    for sublayer in layer._flatten_layers():
        strategy = strategy_of_layer.get(sublayer)
        if sublayer._trainable_variables and strategy and strategy.is_stage:
            scopes.add(strategy)
    return scopes


def _trace_subclassed_model(model: Any, input_shape: Sequence[int] | None) -> Any:
    """Return a functional model of the same layers, by calling the model on a symbolic input."""
    try:
        inputs = keras.Input(input_shape or model.get_build_config()["input_shape"][1:])
        if "training" in inspect.signature(model.call).parameters:
            outputs = model.call(inputs, training=True)
        else:
            outputs = model.call(inputs)
        graph = keras.Model(inputs, outputs)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UsageError(
            f"{model.name} cannot be cut into stages. Make it a functional or sequential model, "
            "or let its call use only layers and keras.ops, and give the Trainer its input_shape."
        ) from error
    if set(map(id, graph.trainable_weights)) != set(map(id, model.trainable_weights)):
        raise UsageError(f"{model.name} has weights outside its layers, so it cannot have stages.")
    return graph


def _assign_stages_by_scope(nodes: list[Any], scopes: list[Strategy]) -> list[int]:
    """Return each node's stage: that of its scope, but never one before those of its inputs."""
    stage_of_tensor: dict[int, int] = {}  # by id
    stage_of_node = []
    for node in nodes:
        node_scopes = _find_scopes(node.operation)
        if len(node_scopes) > 1:
            raise UsageError(
                f"{node.operation.name} spans stages. Give the model its parts instead."
            )
        input_stages = [stage_of_tensor.get(id(tensor), 0) for tensor in node.input_tensors]
        scope_stages = [scopes.index(scope) for scope in node_scopes]
        stage = max(input_stages + scope_stages, default=0)
        stage_of_node.append(stage)
        for tensor in node.outputs:
            stage_of_tensor[id(tensor)] = stage
    return stage_of_node


def _assign_stages_by_cost(graph: Any, nodes: list[Any], loss: Any, stage_count: int) -> list[int]:
    """Return each node's stage, such that the stages cost about the same.

    The nodes are first joined into pieces that no stage will divide. A piece ends at a node past
    which only one tensor goes, provided that the piece has weights and that some later node has
    too. So every piece, and hence every stage, has something to train.
    """
    cut_tensor_ids = {id(tensor) for tensor in keras_graph.find_cut_tensors(graph)}
    weighted_nodes = {
        index for index, node in enumerate(nodes) if costs.estimate_weight_cost(node.operation)
    }
    last_weighted_node = max(weighted_nodes)

    piece_costs = [0]
    piece_of_node = []
    piece_has_weights = False
    for index, node in enumerate(nodes):
        piece_of_node.append(len(piece_costs) - 1)
        piece_costs[-1] += costs.estimate_node_cost(node)
        if index in weighted_nodes:
            piece_has_weights = True
        can_cut_here = id(node.outputs[0]) in cut_tensor_ids
        if can_cut_here and piece_has_weights and index < last_weighted_node:
            piece_costs.append(0)
            piece_has_weights = False
    if len(piece_costs) < stage_count:
        raise UsageError(
            f"pipeline.num_stages is {stage_count}, "
            f"and the model has {len(piece_costs)} trained parts."
        )
    piece_costs[-1] += costs.estimate_weight_cost(loss)
    stage_of_piece = costs.balance_stages(piece_costs, stage_count)
    return [stage_of_piece[piece] for piece in piece_of_node]


def _check_weights(stages: list[Part], loss: Any, scopes: list[Strategy]) -> None:
    """Refuse stages that share a weight, and a stage that has none to train."""
    weight_ids: list[int] = []
    for stage in stages:
        weight_ids.extend(id(weight) for weight in stage.trainable_weights)
    if len(set(weight_ids)) < len(weight_ids):
        raise UsageError("two stages share a weight. Put its uses into one stage.")

    # A classifier gives the last stage weights in any case.
    stages_to_check = stages[:-1] if isinstance(loss, Classifier) else stages
    for index, stage in enumerate(stages_to_check):
        if not stage.trainable_weights:
            name = scopes[index].name or f"stage {index}"
            raise UsageError(
                f"{name} has no weights to train. Make the scopes in the model's order."
            )
