"""The reference's extraction of labels, features and softmax outputs."""

import io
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


def extract(request: Config, group: ProcessGroup) -> None:
    """Write the labels, pooled features and softmax outputs of the validation images, in order."""
    config, data, source = resolve.for_evaluation(request, group)
    val = data.val
    assert config.save_path
    paths = softmax.files(config.save_path, config.model, config.transform)
    for name, path in paths.items():
        require_writable(path, "--save-path")
        if path.exists() and not (
            name == "labels" and np.array_equal(softmax.read(path), val.labels)
        ):
            raise UsageError(f"{path} exists. Remove it, or choose another --save-path.")
    network = group.device.adopt(source.network(config.image_size))
    width = sum(own.weight[0].numel() for own in networks.classifiers(config.model, network))
    embedding = np.zeros((len(val), width), np.float32)
    probabilities = np.zeros((len(val), source.outputs), np.float32)
    loader, log = Loader(config, group, val), Log(active=group.is_main)
    with networks.recording_features(config.model, network) as latest:
        for items, logits in evaluation.outputs(config, group, network, loader, log):
            embedding[items] = latest().cpu().numpy()
            probabilities[items] = np.exp(scoring.log_softmax(logits))
    arrays: dict[str, NDArray[Any]] = {"labels": val.labels}
    arrays["embedding"] = group.all_reduce_sum(embedding).astype(np.float32)
    arrays["softmax"] = group.all_reduce_sum(probabilities).astype(np.float32)
    for name, path in paths.items() if group.is_main else ():
        content = io.BytesIO()
        np.save(content, arrays[name])
        write_bytes(path, content.getvalue())
        log.info(f"Wrote {path} {list(arrays[name].shape)}")
