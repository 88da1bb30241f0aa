"""The settings that stored weights decide: their network and their preprocessing.

This is the part of resolve.py that `Segmenter` needs too, so it imports no TensorFlow.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from common import settings
from common.errors import UsageError
from common.run import summaries
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy import weight_loader
from tensorflow_vnet.deploy.weight_loader import Weights, check_ensemble

_READING_RULES = ("case_rules", "correct_ct")  # a new run reads its cases by today's


def adopt(config: Config, source: Weights, *, for_training: bool = False) -> Config:
    """Return `config` with the weights' settings, where the recipe and the flags leave them open.

    A training on patches takes only the network here. The rest depends on its data, and is decided
    in inherited_plan.py.

    `for_training` says that the weights are the start of a new training. Settings that ask for
    another network than the stored one are refused.
    """
    network = source.manifest.network
    stored = {**network, **source.manifest.preprocessing}
    # --fit comes first, since it decides which settings describe the network. The keyword names the
    # values' origin, and `resolve` lets the flags and the recipe win over it.
    config = settings.resolve(config, weights=settings.pick(stored, ["fit"]))
    stored_fit = stored.get("fit", "resize")
    if config.uses_patches != (stored_fit == "patch"):
        raise UsageError(
            f"{source.folder} has --fit {stored_fit}, and --fit {config.fit} "
            "takes another network. Give other weights, or the recipe that made these."
        )
    plans_anew = for_training and config.uses_patches
    names = list(config.stored_network)
    if not plans_anew:
        names += config.stored_preprocessing
    if for_training:
        names = [name for name in names if name not in _READING_RULES]
    config = settings.resolve(config, weights=settings.pick(stored, names))
    for name in config.stored_network:
        if settings.to_json_value(getattr(config, name)) != network[name]:
            raise UsageError(
                f"{source.folder} has {settings.flag(name)} {network[name]}. "
                "Pass that or leave the setting out, or give other weights."
            )
    if not plans_anew:
        config.check_network()
    return config


def adopt_from_ensemble(config: Config, sources: Sequence[Weights]) -> Config:
    """Return `config` with the first network's settings, if the other networks agree with them."""
    configs = [adopt(config, source) for source in sources]
    check_ensemble(sources, configs)
    return configs[0]


def resolve_inference(config: Config, warn: Callable[[str], None]) -> tuple[Config, list[Weights]]:
    """Return the config and the networks: that of --checkpoint, or those of an ensemble."""
    assert config.checkpoint
    places = weight_loader.list_ensemble([config.checkpoint, *config.ensemble], warn)
    sources = [weight_loader.load(replace(config, checkpoint=place), warn) for place in places]
    if places != [config.checkpoint]:
        folders = ", ".join(str(summaries.shorten_path(source.folder)) for source in sources)
        warn(f"An ensemble of {folders}")
    return adopt_from_ensemble(config, sources), sources


def force_network(config: Config, source: Weights) -> Config:
    """Return `config` with the network settings of `source`, even over flags and recipe."""
    return settings.overrule(config, weights=source.manifest.network)
