"""eval on an export's INT8 file, with the scores and the files that it has in float."""

from functools import partial

from PIL import Image

from common.deploy import int8
from common.deploy.classifier import Classifier
from common.deploy.int8_commands import OpenedFile
from common.deploy.predict import SingleProcess
from common.errors import show
from common.images import sources
from common.images.results import heat_maps
from common.images.results.gallery import DrawOverlay
from common.images.splits import Split
from common.run.evaluation_run import EvaluationRun
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine import target_recall
from pytorch_fixres_npu.engine.assessment import Assessment, check_place
from pytorch_fixres_npu.engine.scores import SingleLabelMeter
from pytorch_fixres_npu.modeling.confidence import Confidence


def _make_drawer(file: OpenedFile, split: Split) -> DrawOverlay | None:
    """Return a function that draws an image's heat map, if the file gives one."""
    classifier = Classifier(file.path)
    if not classifier.has_heat_maps:
        return None

    def draw(item: int, image: Image.Image) -> Image.Image:
        (prediction,) = classifier.predict(split.image(item), heat_maps=True)
        assert prediction.heat_map is not None
        return heat_maps.draw_overlay(image, prediction.heat_map, file.inference)

    return draw


def evaluate(request: Config, file: OpenedFile) -> None:
    """Score the INT8 `file` in onnxruntime, and report as eval does for a float network."""
    manifest = file.export.manifest
    class_count = len(manifest.classes)
    group = SingleProcess()
    config, data = sources.load_for_evaluation(request, group, file.path, manifest, class_count)
    # The thresholds of a calibrated network, or None.
    confidence = Confidence.load(file.export)
    # Only --target-recall needs every class's probability for each image.
    probability_columns = class_count if confidence and confidence.recall_targets else 0
    make_meter = partial(SingleLabelMeter, probability_columns=probability_columns)
    run = EvaluationRun(APP, ("onnxruntime", "numpy"), group)
    run.note(data)  # keeps the data's warnings for the summary
    with run.open(config):
        check_place(run.out)
        meter = int8.score(file.path, file.inference, data.val, make_meter)
        assert isinstance(meter, SingleLabelMeter)
        assessment = Assessment(meter, data.val, data.classes, confidence)
        assessment.add_to_evaluation(run)
        result = run.finish(
            meter.scores(),
            len(data.val),
            manifest.weights_sha256,
            lambda: assessment.render_sections(_make_drawer(file, data.val)),
            {"scored_from": file.path.name} | assessment.to_summary(),
        )
    show(target_recall.describe(assessment.outcomes) + result)
