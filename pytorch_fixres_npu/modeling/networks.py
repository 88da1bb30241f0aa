"""torchvision's ResNets and ResNeXts, a small one for the demo, and any of timm's models.

`ARCHITECTURES` lists the ResNets and ResNeXts; any other architecture is timm's. In one of timm's
names, a *tag* after the dot names weights, as in resnet50.a1_in1k. The *reference* is the original
FixRes code.
"""

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torchvision
from torch import nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet

from common import settings
from common.errors import UsageError
from pytorch_fixres_npu.config import ARCHITECTURES, PNASNET, architecture_of

StateDict = Mapping[str, torch.Tensor]

ANY_CLASS_COUNT = 2  # for a network whose classifier will not be used
HEADS_PREFIX = "heads."  # of the tensors that modeling/heads.py adds to a backbone's


def _build_resnet8(classes: int) -> nn.Module:
    """Build the demo's small ResNet: three stages of one block, under torchvision's names."""

    def build_stage(inputs: int, width: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        return nn.Sequential(BasicBlock(inputs, width, 2, shortcut))

    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        layer1=nn.Sequential(BasicBlock(16, 16)),
        layer2=build_stage(16, 32),
        layer3=build_stage(32, 64),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


def _build_pnasnet(classes: int) -> nn.Module:
    """Build PNASNet with the original's padding. timm's agrees with that only at some sizes."""
    from timm.models import pnasnet

    network = pnasnet.PNASNet5Large(classes, drop_rate=0.5, pad_type="")
    # timm's own cell with its numbers of channels, and only the padding changed.
    network.cell_4 = pnasnet.Cell(1080, 432, 1080, 432, pad_type="same", is_reduction=True)
    return network


def find_timm_config(name: str) -> Any:
    """Return timm's description of an architecture, or of the weights that a tag names."""
    import timm  # it takes seconds, which a ResNet need not wait

    name = name.removeprefix("timm/").lower()
    if not timm.is_model(name):
        hint = settings.suggest_nearest(name, [*ARCHITECTURES, *timm.list_models()])
        raise UsageError(f"{name} is neither a ResNet of torchvision nor a model of timm.{hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        model = name.partition(".")[0]
        tags = ", ".join(timm.list_pretrained(f"{model}.*")) or "none"
        raise UsageError(f"timm has no weights {name}. Of that model it has: {tags}.") from error


def find_preprocessing(name: str) -> dict[str, Any]:
    """Return the settings with which a model's images are prepared, as timm states them.

    The ResNets keep the reference's size and crop, and take at most the normalisation.
    """
    is_resnet = architecture_of(name) in ARCHITECTURES
    has_tag = "." in name
    if is_resnet and not has_tag:
        return {}
    timm_config = find_timm_config(name)
    channels, height, _width = timm_config.input_size
    if channels != 3:
        raise UsageError(f"{name} does not take RGB images. Choose another model.")
    normalisation = {"mean": timm_config.mean, "std": timm_config.std}
    if is_resnet:
        return normalisation
    return normalisation | {
        "image_size": height,
        "crop_fraction": min(timm_config.crop_pct, 1),
        "interpolation": "bilinear" if timm_config.interpolation == "bilinear" else "bicubic",
    }


def has_fixed_size(architecture: str) -> bool:
    """Whether the weights are for one input size, as a transformer's are."""
    if architecture in ARCHITECTURES:
        return False
    return bool(find_timm_config(architecture).fixed_input_size)


def classifier_names(architecture: str) -> tuple[str, ...]:
    """Return the names of the last linear layers. A distilled model has two, and averages them."""
    if architecture in ARCHITECTURES:
        return ("fc",)
    names = find_timm_config(architecture).classifier
    if isinstance(names, str):
        return (names,)
    return tuple(names or ("head",))


def remove_heads(weights: StateDict) -> dict[str, torch.Tensor]:
    return {name: tensor for name, tensor in weights.items() if not name.startswith(HEADS_PREFIX)}


def remove_classifier(architecture: str, weights: StateDict) -> dict[str, torch.Tensor]:
    """Return the weights without those of the classifier and of the heads."""
    prefixes = (HEADS_PREFIX, *(f"{name}." for name in classifier_names(architecture)))
    return {name: tensor for name, tensor in weights.items() if not name.startswith(prefixes)}


def get_classifiers(architecture: str, network: nn.Module) -> list[Any]:
    """Return the backbone's last linear layers: one, or two in a distilled model."""
    is_under_heads = hasattr(network, "backbone") and hasattr(network, "heads")
    backbone: Any = network.backbone if is_under_heads else network
    return [backbone.get_submodule(name) for name in classifier_names(architecture)]


def count_classes(architecture: str, network: nn.Module) -> int:
    return len(get_classifiers(architecture, network)[0].weight)


def _build(architecture: str, classes: int, size: int | None = None, **options: Any) -> Any:
    """Build an architecture, with random weights unless timm's `options` say otherwise.

    `size` is the input's side, which only a model of a fixed size needs.
    """
    if architecture == "ResNet8":
        return _build_resnet8(classes)
    if architecture == PNASNET:
        return _build_pnasnet(classes)
    if architecture.startswith("ResNeXt101_32x"):  # torchvision names only the narrowest
        width = int(architecture.removeprefix("ResNeXt101_32x").removesuffix("d"))
        return ResNet(Bottleneck, [3, 4, 23, 3], classes, groups=32, width_per_group=width)
    if architecture in ARCHITECTURES:
        return torchvision.models.get_model(architecture.lower(), num_classes=classes)
    import timm

    if has_fixed_size(architecture) and size:
        options["img_size"] = size
    return timm.create_model(architecture, num_classes=classes, **options)


def create(
    architecture: str,
    classes: int,
    seed: int = 0,
    weights: StateDict | None = None,
    size: int | None = None,
) -> Any:
    """Build a network for inputs of that `size`.

    Its tensors are drawn from `seed`, and those that `weights` has are then replaced.
    """
    torch.manual_seed(seed)
    network = _build(architecture, classes, size)
    random_tensors = network.state_dict()
    tensors = random_tensors | dict(weights or {})
    try:
        if has_fixed_size(architecture) and _shapes(tensors) != _shapes(random_tensors):
            # These weights are for another input size, so timm loads them as if they were
            # pretrained.
            source = {"state_dict": tensors, "num_classes": classes, "custom_load": False}
            # timm resamples the embeddings of the positions as it loads them.
            return _build(
                architecture, classes, size, pretrained=True, pretrained_cfg_overlay=source
            )
        network.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise UsageError(f"the weights do not fit a {architecture}. {cause}") from error
    return network


def _shapes(tensors: StateDict) -> dict[str, torch.Size]:
    """Return the shapes of the floating-point tensors, by name."""
    return {name: tensor.shape for name, tensor in tensors.items() if tensor.is_floating_point()}


def _backbone_shapes(architecture: str, weights: StateDict) -> dict[str, torch.Size]:
    return _shapes(remove_classifier(architecture, weights))


def list_backbone_tensors(architecture: str) -> set[str]:
    """Return the names of a model's floating-point tensors, apart from the classifier's."""
    network = _build(architecture, ANY_CLASS_COUNT)
    return set(_backbone_shapes(architecture, network.state_dict()))


def has_backbone_tensors(architecture: str, names: set[str], weights: StateDict) -> bool:
    """Whether the floating-point tensors of `weights`, apart from the classifier's, are `names`."""
    return _backbone_shapes(architecture, weights).keys() == names


def recognise(weights: StateDict) -> str | None:
    """Return the ResNet that has the names and shapes of `weights`, with any classifier."""
    shapes = _backbone_shapes(ARCHITECTURES[0], weights)  # all name their classifier alike
    for architecture in ARCHITECTURES:
        with torch.device("meta"):  # allocates nothing
            candidate = _build(architecture, ANY_CLASS_COUNT)
        if _backbone_shapes(architecture, candidate.state_dict()) == shapes:
            return architecture
    return None


def get_first_stages(architecture: str, network: Any, count: int) -> list[nn.Module]:
    """Return the modules of the stem and of `count` quarters of the body. For 0, return none."""
    if not count:
        return []
    if architecture in ARCHITECTURES:
        names = {"conv1", "bn1", *(f"layer{stage + 1}" for stage in range(count))}
        return [module for name, module in network.named_children() if name in names]
    import timm

    # timm groups the modules' names by depth: the stem, each block or stage, and then the head.
    names_by_depth = timm.models.group_modules(network, network.group_matcher(coarse=True))
    stem, *blocks, _head = (names_by_depth[depth] for depth in sorted(names_by_depth))
    first_blocks = blocks[: round(len(blocks) * count / 4)]
    return [network.get_submodule(name) for name in itertools.chain(stem, *first_blocks)]


@contextmanager
def record_features(architecture: str, network: nn.Module) -> Iterator[Callable[[], Any]]:
    """Yield a function that returns the classifier's input in the latest forward pass."""
    classifiers = get_classifiers(architecture, network)
    latest_inputs: dict[nn.Module, torch.Tensor] = {}

    def record(classifier: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        features = inputs[0]
        if features.ndim == 4:  # the classifier is a convolution, so pool its input
            features = features.mean((2, 3))
        latest_inputs[classifier] = features

    def get_features() -> torch.Tensor:
        return torch.cat([latest_inputs[classifier] for classifier in classifiers], dim=1).float()

    with ExitStack() as hooks:
        for classifier in classifiers:
            hooks.enter_context(classifier.register_forward_pre_hook(record))
        yield get_features


@torch.no_grad()
def set_classifier(architecture: str, network: nn.Module, weight: Any, bias: Any) -> None:
    """Make the network's logits `features @ weight.T + bias`. `weight` is [classes, features].

    A distilled model averages two classifiers, so each gets twice its half of the columns.
    """
    classifiers = get_classifiers(architecture, network)
    parts = torch.as_tensor(weight).chunk(len(classifiers), dim=1)
    for classifier, part in zip(classifiers, parts, strict=True):
        if classifier.bias is None:
            raise UsageError(f"{architecture}'s classifier has no bias, which a probe needs.")
        classifier.weight.copy_(len(classifiers) * part.reshape(classifier.weight.shape))
        classifier.bias.copy_(torch.as_tensor(bias))


def copy_weights(network: nn.Module) -> dict[str, torch.Tensor]:
    """Return a copy of the state dict, on the CPU and in the plain layout that files hold."""
    return {
        name: tensor.cpu().clone(memory_format=torch.contiguous_format)
        for name, tensor in network.state_dict().items()
    }
