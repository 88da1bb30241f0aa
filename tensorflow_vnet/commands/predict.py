"""The predict command on TensorFlow. predict_on_cpu.py has it without."""

from collections.abc import Sequence
from pathlib import Path

from common.files import require_writable
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import inference, predictions, review, stored_settings


def predict(request: Config, places: Sequence[Path], folder: Path, log: Log) -> None:
    """Write a mask into `folder` for each scan in `places`, which are files or folders."""
    require_writable(folder / review.TABLE)
    # `request` has the flags. The stored weights of each network, `sources`, add their settings.
    config, sources = stored_settings.resolve_inference(request, log.info)
    predictor = inference.load_predictor(config, sources, log.info)
    predictions.write(predictor, sources[0], places, folder, log)
