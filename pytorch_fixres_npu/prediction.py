"""A network's outputs for many images: predict, and the reference's extraction."""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import classification, metrics
from common.errors import UsageError
from common.files import write_bytes
from common.log import Log
from pytorch_fixres_npu import evaluation, softmax, sources
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.loader import Loader
from pytorch_fixres_npu.runtime import Group


def predict(config: Config, group: Group, places: list[Path]) -> None:
    images = classification.find_images(config, group, places)
    source = sources.require(config, group.say)
    config = sources.adopt(config, source)
    classes = classification.names_or_numbers(config, source.manifest, source.outputs)
    network, loader = group.device.adopt(source.network()), Loader(config, group, images)
    predictions = []
    for items, logits in evaluation.outputs(config, group, network, loader, Log()):
        predictions += metrics.predictions([images.files[item] for item in items], logits, classes)
    classification.write_predictions(config.out, predictions)


def extract(config: Config, group: Group) -> None:
    """Write the labels, pooled features and softmax outputs of the validation images, in order."""
    source = sources.require(config, group.say)
    config = sources.adopt(config, source)
    config = classification.with_data_of_run(config, group, source.path, source.manifest)
    val = classification.load_for_scoring(config, group, source.manifest, source.outputs).val
    assert config.save_path
    paths = softmax.files(config.save_path, config.architecture, config.transform)
    for name, path in paths.items():
        if path.exists() and not (
            name == "labels" and np.array_equal(softmax.read(path), val.labels)
        ):
            raise UsageError(f"{path} exists. Remove it, or choose another --save-path.")
    network = group.device.adopt(source.network())
    embedding = np.zeros((len(val), network.fc.in_features), np.float32)
    probabilities = np.zeros((len(val), source.outputs), np.float32)
    features: list[NDArray[Any]] = []
    network.fc.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].cpu().numpy()))
    loader, log = Loader(config, group, val), Log(active=group.leads)
    for items, logits in evaluation.outputs(config, group, network, loader, log):
        embedding[items], probabilities[items] = features.pop(), np.exp(metrics.log_softmax(logits))
    arrays: dict[str, NDArray[Any]] = {"labels": val.labels}
    arrays["embedding"] = group.sum(embedding).astype(np.float32)
    arrays["softmax"] = group.sum(probabilities).astype(np.float32)
    for name, path in paths.items() if group.leads else ():
        content = io.BytesIO()
        np.save(content, arrays[name])
        write_bytes(path, content.getvalue())
        log.say(f"Wrote {path} {list(arrays[name].shape)}")
