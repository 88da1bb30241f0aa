"""reprise-predict on a V-Net's export. pyproject.toml registers it, and it needs no TensorFlow."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from common import settings
from common.errors import UsageError, show
from tensorflow_vnet.config import Config


def main(argv: Sequence[str]) -> None:
    """Read reprise-predict's command line, and write a mask for each scan that it names."""
    parser = argparse.ArgumentParser(
        prog="reprise-predict",
        description="Segment scans with a V-Net's export, without TensorFlow.",
        allow_abbrev=False,
    )
    parser.add_argument("scans", nargs="+", type=Path, metavar="FILE_OR_FOLDER")
    parser.add_argument(
        "--checkpoint",
        action="append",
        type=Path,
        help="an export or its run; repeat it for an ensemble",
    )
    parser.add_argument(
        "--out", type=Path, metavar="DIR", help="folder for the results (default: predictions)"
    )
    parser.add_argument(
        "--modality", metavar="NAMES", help=settings.get_rules(Config)["modality"].help
    )
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda, or auto for a GPU if onnxruntime can use one"
    )
    parser.add_argument(
        "--threads", type=int, metavar="N", help="threads for the network (default: one per core)"
    )
    parser.add_argument("--float", action="store_true", help="never compute in bfloat16")
    switches = (
        *("dicom_seg", "dicom_rtstruct", "probabilities", "time_series"),
        *("allow_misfits", "assume_aligned", "skip_bad_files"),
    )
    for name in switches:
        parser.add_argument(
            settings.flag(name), action="store_true", help=settings.get_rules(Config)[name].help
        )
    flags = parser.parse_intermixed_args(argv)
    try:
        from common.logging import Log
        from tensorflow_vnet.deploy import onnx_engine, predictions, segmenter

        config = Config(
            modality=flags.modality,
            bfloat16=not flags.float,
            **settings.pick(vars(flags), switches),
        )
        engine = onnx_engine.choose(flags.device, flags.threads)
        predictor, weights = segmenter.load(config, flags.checkpoint, engine, show)
        show(f"Using {engine}")
        folder = (flags.out or Path(predictions.FOLDER)).absolute()
        predictions.write(predictor, weights, flags.scans, folder, Log(unit="vol"))
    except ModuleNotFoundError as error:
        raise UsageError(f'{error}: pip install "reprise[segment]"') from error
