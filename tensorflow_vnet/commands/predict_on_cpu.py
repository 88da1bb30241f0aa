"""The predict command for exported weights on a CPU, where it is quickest without TensorFlow."""

from collections.abc import Sequence
from pathlib import Path

from common import checkpoints
from common.distributed import accelerators
from common.files import require_writable
from common.logging import Log
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import (
    onnx_engine,
    predictions,
    review,
    segmenter,
    stored_settings,
    weight_loader,
)
from tensorflow_vnet.deploy.weight_loader import Weights


def _needs_tensorflow(request: Config) -> bool:
    """Return whether the flags, the machine or the kind of weights call for TensorFlow."""
    assert request.checkpoint
    if request.use_amp or request.use_xla or request.bfloat16:
        return True
    if not accelerators.is_surely_cpu(request.device):
        return True
    named = [request.checkpoint, *request.ensemble]
    places = weight_loader.list_ensemble(named, warn=lambda _: None)
    return not all(map(checkpoints.find_manifest, places))  # NVIDIA's checkpoints have none


def _find_onnx_file(source: Weights) -> Path | None:
    """Return the ONNX file of these very weights: their own, or that of their run's export."""
    folder = source.folder
    if source.manifest.is_checkpoint:
        folder = folder.resolve().parent.parent / "export"  # from RUN/checkpoints/EPOCH
    manifest = checkpoints.find_manifest(folder)
    if not manifest or manifest.weights_sha256 != source.manifest.weights_sha256:
        return None
    if onnx_engine.FILE not in manifest.files:
        return None
    return checkpoints.find_file(folder, onnx_engine.FILE)


def try_to_predict(request: Config, places: Sequence[Path]) -> bool:
    """Write a mask for each scan in `places`, or return False if that takes TensorFlow."""
    folder = request.out or Path(predictions.FOLDER).absolute()
    require_writable(folder / review.TABLE)
    if _needs_tensorflow(request):
        return False
    notes: list[str] = []  # held back, since the command on TensorFlow would repeat them
    config, sources = stored_settings.resolve_inference(request, notes.append)
    files = [file for source in sources if (file := _find_onnx_file(source))]
    if len(files) < len(sources):
        return False

    log = Log(unit="vol")
    engine = onnx_engine.choose("cpu")
    for note in (*notes, f"Using {engine}"):
        log.info(note)
    predictor = segmenter.build_predictor(config, sources[0], files, engine)
    predictions.write(predictor, sources[0], places, folder, log)
    return True
