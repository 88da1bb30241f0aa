"""torchvision's ResNets and ResNeXts, a small one for the demo, and any of timm's models."""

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


def _resnet8(classes: int) -> nn.Module:
    def stage(inputs: int, width: int) -> nn.Module:
        shortcut = nn.Sequential(nn.Conv2d(inputs, width, 1, 2, bias=False), nn.BatchNorm2d(width))
        return nn.Sequential(BasicBlock(inputs, width, 2, shortcut))

    layers = OrderedDict[str, nn.Module](
        conv1=nn.Conv2d(3, 16, 3, 2, 1, bias=False),
        bn1=nn.BatchNorm2d(16),
        relu=nn.ReLU(),
        layer1=nn.Sequential(BasicBlock(16, 16)),
        layer2=stage(16, 32),
        layer3=stage(32, 64),
        avgpool=nn.AdaptiveAvgPool2d(1),
        flatten=nn.Flatten(),
        fc=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


def _pnasnet(classes: int) -> nn.Module:
    """With the original's padding. timm's own is the same at 331 px, but not at every size."""
    from timm.models import pnasnet

    network = pnasnet.PNASNet5Large(classes, drop_rate=0.5, pad_type="")
    network.cell_4 = pnasnet.Cell(1080, 432, 1080, 432, pad_type="same", is_reduction=True)
    return network


def card(name: str) -> Any:
    """Return timm's description of an architecture, or of the weights that a tag names."""
    import timm  # it takes seconds, which a ResNet need not wait

    name = name.removeprefix("timm/").lower()
    if not timm.is_model(name):
        hint = settings.suggest_nearest(name, [*ARCHITECTURES, *timm.list_models()])
        raise UsageError(f"{name} is neither a ResNet of torchvision nor a model of timm.{hint}")
    try:
        return timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(f"{name.partition('.')[0]}.*")) or "none"
        raise UsageError(f"timm has no weights {name}. Of that model it has: {tags}.") from error


def test_settings(name: str) -> dict[str, Any]:
    """Return how a model's pictures are prepared. The ResNets keep the reference's crop."""
    is_resnet = architecture_of(name) in ARCHITECTURES
    if is_resnet and "." not in name:
        return {}
    own = card(name)
    if own.input_size[0] != 3:
        raise UsageError(f"{name} does not take RGB pictures. Choose another model.")
    kind = "bilinear" if own.interpolation == "bilinear" else "bicubic"
    crop = {"image_size": own.input_size[1], "crop_fraction": min(own.crop_pct, 1)}
    return {"mean": own.mean, "std": own.std} | (
        {} if is_resnet else crop | {"interpolation": kind}
    )


def has_fixed_size(architecture: str) -> bool:
    """Whether the weights are for one input size, as a transformer's are."""
    return architecture not in ARCHITECTURES and bool(card(architecture).fixed_input_size)


def classifier_names(architecture: str) -> tuple[str, ...]:
    """A distilled model has two classifiers, and averages their logits."""
    names = "fc" if architecture in ARCHITECTURES else card(architecture).classifier
    return (names,) if isinstance(names, str) else tuple(names or ("head",))


def without_classifier(architecture: str, weights: StateDict) -> dict[str, torch.Tensor]:
    own = tuple(f"{name}." for name in classifier_names(architecture))
    return {name: tensor for name, tensor in weights.items() if not name.startswith(own)}


def classifiers(architecture: str, network: nn.Module) -> list[Any]:
    return [network.get_submodule(name) for name in classifier_names(architecture)]


def _build(architecture: str, classes: int, size: int | None = None, **options: Any) -> Any:
    if architecture == "ResNet8":
        return _resnet8(classes)
    if architecture == PNASNET:
        return _pnasnet(classes)
    if architecture.startswith("ResNeXt101_32x"):  # torchvision names only the narrowest
        width = int(architecture.removeprefix("ResNeXt101_32x").removesuffix("d"))
        return ResNet(Bottleneck, [3, 4, 23, 3], classes, groups=32, width_per_group=width)
    if architecture in ARCHITECTURES:
        return torchvision.models.get_model(architecture.lower(), num_classes=classes)
    import timm

    options |= {"img_size": size} if has_fixed_size(architecture) and size else {}
    return timm.create_model(architecture, num_classes=classes, **options)


def create(
    architecture: str,
    classes: int,
    seed: int = 0,
    weights: StateDict | None = None,
    size: int | None = None,
) -> Any:
    """A seeded network for inputs of that `size`, with `weights` in place of the ones they name."""
    torch.manual_seed(seed)
    network = _build(architecture, classes, size)
    fresh = network.state_dict()
    tensors = fresh | dict(weights or {})
    try:
        if has_fixed_size(architecture) and _shapes(tensors) != _shapes(fresh):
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
    return {name: t.shape for name, t in tensors.items() if t.is_floating_point()}


def tensor_names(architecture: str) -> set[str]:
    """Return the names of a model's floating-point tensors, the classifier aside."""
    return set(_shapes(without_classifier(architecture, _build(architecture, 2).state_dict())))


def is_whole(architecture: str, names: set[str], weights: StateDict) -> bool:
    """Whether `weights` are a model's `tensor_names`, with any classifier and input size."""
    return _shapes(without_classifier(architecture, weights)).keys() == names


def recognise(weights: StateDict) -> str | None:
    """Return the ResNet whose tensors, the classifier aside, are all in `weights`."""
    wanted = _shapes(without_classifier(ARCHITECTURES[0], weights))
    with torch.device("meta"):
        built = ((name, _build(name, 2).state_dict()) for name in ARCHITECTURES)
        return next((a for a, own in built if _shapes(without_classifier(a, own)) == wanted), None)


def first_stages(architecture: str, network: Any, count: int) -> list[nn.Module]:
    """Return the modules of the stem and of that many quarters of the body, or nothing for none."""
    if architecture in ARCHITECTURES or not count:
        names = {"conv1", "bn1", *(f"layer{stage + 1}" for stage in range(count))}
        return [module for name, module in network.named_children() if count and name in names]
    import timm

    groups = timm.models.group_modules(network, network.group_matcher(coarse=True))
    stem, *body, _head = (groups[key] for key in sorted(groups))
    chosen = [stem, *body[: round(len(body) * count / 4)]]
    return [network.get_submodule(name) for group in chosen for name in group]


@contextmanager
def recording_features(architecture: str, network: nn.Module) -> Iterator[Callable[[], Any]]:
    """Yield a function that returns what the classifier took in the latest forward pass."""
    taken: dict[nn.Module, torch.Tensor] = {}

    def record(module: nn.Module, inputs: tuple[torch.Tensor, ...]) -> None:
        taken[module] = inputs[0].mean((2, 3)) if inputs[0].ndim == 4 else inputs[0]

    with ExitStack() as stack:
        for module in (own := classifiers(architecture, network)):
            stack.enter_context(module.register_forward_pre_hook(record))
        yield lambda: torch.cat([taken[module] for module in own], dim=1).float()


@torch.no_grad()
def set_classifier(architecture: str, network: nn.Module, weight: Any, bias: Any) -> None:
    """`weight` is [classes, features]."""
    own = classifiers(architecture, network)
    for module, part in zip(own, torch.as_tensor(weight).chunk(len(own), dim=1), strict=True):
        if module.bias is None:
            raise UsageError(f"{architecture}'s classifier has no bias, which a probe needs.")
        module.weight.copy_(len(own) * part.reshape(module.weight.shape))
        module.bias.copy_(torch.as_tensor(bias))


def weights_of(network: nn.Module) -> dict[str, torch.Tensor]:
    tensors = network.state_dict().items()
    return {n: t.cpu().clone(memory_format=torch.contiguous_format) for n, t in tensors}
