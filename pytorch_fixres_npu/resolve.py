"""Why each setting has its value, for each command.

arguments.py gives the values of flags and recipe. The functions here add the other origins, and
return a config that no longer changes. `settings.ORIGINS` has the order in which origins win.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace

from common import settings
from common.errors import UsageError
from common.images import classification, sources
from common.images.sides import DIVISION
from common.images.splits import ImageData
from common.images.tuning import plan
from common.images.tuning.linear_probe import Features
from common.logging import Log
from common.run import resuming
from pytorch_fixres_npu import APP
from pytorch_fixres_npu.config import PREPROCESSING, Config
from pytorch_fixres_npu.deploy import weight_loader
from pytorch_fixres_npu.deploy.weight_loader import Weights
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import probe

_CROPS = ("train_size", "crop_scale", "jitter")
_BENCHMARK_ON_A_CPU = {"benchmark_steps": 4, "benchmark_warmup_steps": 1}


def for_training(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights | None]:
    """Return the config, the data and, unless the run resumes, the weights to start from."""
    own = resuming.own_settings(config, APP)
    config = resuming.resumed(config, own, ("model", "fit_classifier", *PREPROCESSING))
    source = None if own else weight_loader.load(config, group.info)
    parent = source.manifest if source else {}
    if source:
        config = _with_weights(config, source)
    if config.is_finetune and source:
        config = sources.with_data_of_run(config, source.path, parent, training=True)
    elif config.is_finetune:
        config = settings.resolve(config, checkpoint=settings.pick(own, (*sources.DATA, *DIVISION)))
    config = sources.located(config)
    data = classification.load_images(config, group, manifest=parent)
    if source and config.is_finetune and not source.has_classifier_for(data.classes):
        # A few steps at fine-tuning's rate would leave a new classifier at chance.
        config = settings.resolve(config, plan={"fit_classifier": True})
    crops = () if config.is_finetune else _CROPS

    def extractor(planned: Config) -> Features:
        assert source
        network = group.device.adopt(source.backbone())
        return probe.extractor(planned, group, network, Log(active=group.is_main))

    config, data = plan.complete(
        config, group, data, own, parent, extractor, crops, adapts=config.adapt
    )
    return resuming.with_replicas(config, own, group.size), data, source


def for_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, Weights]:
    source = weight_loader.require(config, warn)
    return _with_weights(config, source), source


def for_evaluation(config: Config, group: ProcessGroup) -> tuple[Config, ImageData, Weights]:
    config, source = for_inference(config, group.info)
    config, data = sources.for_evaluation(
        config, group, source.path, source.manifest, source.outputs
    )
    return config, data, source


@contextmanager
def for_benchmark(named: Config, group: ProcessGroup) -> Iterator[tuple[Config, str]]:
    """Yield the config and a description of its data."""
    with sources.for_benchmark(named, group.size) as (config, origin):
        if group.device.kind == "cpu":
            config = settings.resolve(config, fallback=_BENCHMARK_ON_A_CPU)
        if config.data and not named.data:  # a generated sample's cache goes when the sample does
            config = replace(config, cache_dir=config.data / ".cache")
        yield config, origin


def _with_weights(config: Config, source: Weights) -> Config:
    stored = settings.pick(source.manifest.get("preprocessing", {}), PREPROCESSING)
    config = settings.resolve(config, weights={"model": source.architecture, **stored})
    if config.model != source.architecture:
        raise UsageError(
            f"{source.path} holds a {source.architecture}, not a {config.model}. "
            f"Pass --model {source.architecture}, or give other weights."
        )
    return config
