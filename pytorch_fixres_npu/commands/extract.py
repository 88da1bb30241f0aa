"""The reference's extraction of labels, features and softmax outputs.

`request` is the config as the flags and any recipe give it, before `resolve` fills in the rest.
"""

import io
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common.errors import UsageError
from common.files import require_writable, write_bytes
from common.images.results import scoring
from common.logging import Log
from pytorch_fixres_npu import resolve
from pytorch_fixres_npu.commands import softmax
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import evaluation
from pytorch_fixres_npu.modeling import networks


def _check_places(paths: dict[str, Path], labels: NDArray[np.int64]) -> None:
    """Refuse output paths that are not writable, or whose files would be replaced.

    All networks share the file of labels, so that one may exist if it has the same `labels`.
    """
    for name, path in paths.items():
        require_writable(path, "--save-path")
        if not path.exists():
            continue
        if name != "labels" or not np.array_equal(softmax.read(path), labels):
            raise UsageError(f"{path} exists. Remove it, or choose another --save-path.")


def extract(request: Config, group: ProcessGroup) -> None:
    """Write the labels, pooled features and softmax outputs of the validation images, in order."""
    config, data, source = resolve.resolve_evaluation(request, group)
    val = data.val
    assert config.save_path
    paths = softmax.name_files(config.save_path, config.model, config.transform)
    _check_places(paths, val.labels)
    network = group.device.place_network(source.build_network(config.image_size))
    classifiers = networks.get_classifiers(config.model, network)
    # The features are the inputs of the classifier, or of both if a distilled model has two.
    feature_count = sum(classifier.weight[0].numel() for classifier in classifiers)

    # Each rank fills the rows of its images, so the sum over the ranks has them all.
    features = np.zeros((len(val), feature_count), np.float32)
    probabilities = np.zeros((len(val), source.class_count), np.float32)
    loader = Loader(config, group, val)
    log = Log(active=group.is_main)
    with networks.record_features(config.model, network) as get_features:
        for items, logits in evaluation.compute_logits(config, group, network, loader, log):
            features[items] = get_features().cpu().numpy()
            probabilities[items] = np.exp(scoring.log_softmax(logits))
    arrays: dict[str, NDArray[Any]] = {
        "labels": val.labels,
        "embedding": group.all_reduce_sum(features).astype(np.float32),
        "softmax": group.all_reduce_sum(probabilities).astype(np.float32),
    }
    if not group.is_main:
        return
    for name, path in paths.items():
        content = io.BytesIO()
        np.save(content, arrays[name])
        write_bytes(path, content.getvalue())
        log.info(f"Wrote {path} {list(arrays[name].shape)}")
