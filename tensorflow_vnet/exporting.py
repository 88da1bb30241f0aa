"""Export to SavedModel and ONNX, each checked by loading it again."""

import io
import logging
import tarfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from common import checkpoints, commands, settings
from common.errors import RunError, UsageError
from common.files import write_bytes
from common.log import quiet
from tensorflow_vnet import APP, inference, sources
from tensorflow_vnet.config import PREPROCESSING, Config
from tensorflow_vnet.sources import Source

ONNX, SAVED_MODEL = "model.onnx", "saved_model.pb"
FILES = [ONNX, SAVED_MODEL, "fingerprint.pb", "variables/variables.index"]
TOLERANCE = 1e-3  # of the largest logit
_CARRIED = ("app", "network", "loss", "weights_sha256", "classes", "label_values", "held_out")


def _write(config: Config, source: Source, folder: Path) -> None:
    root, channels = tf.Module(), len(source.modalities)
    root.network = network = source.network(config)  # named as in a checkpoint: both load alike
    signature = [tf.TensorSpec((None, None, None, None, channels), name="volumes")]
    serve = tf.function(lambda volumes: {"logits": network(volumes)}, signature, autograph=False)
    loaded: dict[str, inference.Forward] = {}
    if config.to != "onnx":
        try:
            tf.saved_model.save(root, str(folder), signatures=serve)
        except tf.errors.OpError as error:
            raise OSError(error.message.rpartition("; ")[2].partition(" [")[0]) from error
        saved = tf.saved_model.load(str(folder))
        served = saved.signatures["serving_default"]
        loaded[SAVED_MODEL] = lambda volumes: served(tf.constant(volumes))["logits"]
    if config.to != "savedmodel":
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.CRITICAL)
        model, _ = tf2onnx.convert.from_function(serve, signature, opset=17)
        (folder / ONNX).write_bytes(model.SerializeToString())
        loaded[ONNX] = inference.from_onnx(folder / ONNX)
    # Sides that differ show swapped axes, and small ones keep the check quick on any grid.
    shape = (2, *(config.stride * times for times in (2, 3, 1)), channels)
    probe = np.random.default_rng(0).standard_normal(shape, np.float32)
    expected = network(tf.constant(probe)).numpy()
    for name, forward in loaded.items():
        distance = float(np.abs(forward(probe) - expected).max())
        if not distance <= TOLERANCE * max(1.0, np.abs(expected).max()):
            raise RunError(
                f"{name} is {distance:.2g} from the network, so the export was not kept."
            )


def export(config: Config, source: Source, folder: Path) -> None:
    """Always in float32 and on the CPU, so that the check does not depend on a card's rounding."""
    checkpoints.check_export_folder(folder, FILES)
    chosen = {name: settings.plain_value(getattr(config, name)) for name in PREPROCESSING}
    details = {name: source.manifest[name] for name in _CARRIED}
    details["preprocessing"] = source.manifest["preprocessing"] | chosen
    with quiet(), tf.device("CPU"):
        checkpoints.save_export(folder, lambda staging: _write(config, source, staging), details)


def _compress(folder: Path, archive: Path) -> None:
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:gz") as tar:
        for name in (checkpoints.MANIFEST, *checkpoints.verify(folder, APP).manifest["files"]):
            tar.add(folder / name, f"{folder.name}/{name}")
    write_bytes(archive, content.getvalue())


def export_command(config: Config, folder: Path | None = None) -> None:
    source = sources.load(config, print)
    config = sources.adopt(config, source)
    folder = folder or commands.export_folder(
        config, source.folder / checkpoints.MANIFEST, source.manifest
    )
    archive = folder.with_name(f"{folder.name}.tar.gz")
    if config.compress and archive.exists():
        raise UsageError(f"{archive} exists. Remove it, or export somewhere else.")
    export(config, source, folder)
    print(f"Exported {source.folder} to {folder}, and checked it by loading it again.")
    if config.compress:
        _compress(folder, archive)
        print(f"Wrote {archive}")
