"""The back ends that can run a training step: which one a run takes, and what each needs.

"resunit" is the back end "fused" with --fuse-resunit. All of them train the same layers, so a
checkpoint does not depend on its back end.
"""

from typing import Any

import paddle
from paddle.jit.dy2static.utils import ENV_ENABLE_CINN_IN_DY2ST

from common.errors import UsageError
from paddle_resnet.config import Config
from paddle_resnet.distributed import devices
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine.objective import Objective
from paddle_resnet.modeling.architectures import ARCHITECTURES
from paddle_resnet.modeling.fused import FusedResNet
from paddle_resnet.modeling.resnet import ResNet

# The flags that choose each back end.
FLAGS = {
    "eager": "--backend eager",
    "static": "--backend static",
    "fused": "--backend fused",
    "resunit": "--fuse-resunit",
    "cinn": "--backend cinn",
}
# For a back end that fails, the flags that choose the next plainer one.
WAY_AROUND = {
    "static": "--backend eager",
    "fused": "--backend static",
    "resunit": "--fuse-resunit false",
    "cinn": "--backend static",
}


def choose(config: Config) -> str:
    """Return the back end that the settings ask for. "auto" is fused wherever that can be."""
    if config.eager:
        return "eager"
    if config.fuse_resunit:
        return "resunit"
    if config.backend != "auto":
        return config.backend
    return "static" if _explain_no_fusion(config) else "fused"


def require(config: Config, group: ProcessGroup) -> None:
    """Refuse a back end that cannot run with these settings, or on this device."""
    backend = choose(config)
    if obstacle := find_obstacle(backend, config, group):
        raise UsageError(f"{FLAGS[backend]} {obstacle}. Use {WAY_AROUND[backend]}.")


def find_obstacle(backend: str, config: Config, group: ProcessGroup) -> str:
    """Return what the back end needs and does not have, or "" if it can run."""
    if backend == "cinn":
        return _explain_no_cinn(group)
    if backend == "fused":
        return _explain_no_fusion(config)
    if backend == "resunit":
        return _explain_no_fusion(config) or _explain_no_residual_unit(group)
    return ""


def _explain_no_fusion(config: Config) -> str:
    if not config.amp or config.data_layout != "NHWC":
        return "needs a GPU with --amp and --data-layout NHWC"
    if config.qat:
        return "cannot be used with --qat, which rounds between the layers that are fused"
    stage_count = len(ARCHITECTURES[config.model].depths)
    if config.freeze_bn or config.freeze_backbone or config.frozen_stages >= stage_count:
        return "fuses only batch normalisation that trains, and all of it is frozen"
    return ""


def _explain_no_residual_unit(group: ProcessGroup) -> str:
    major, minor = paddle.device.cuda.get_device_capability(group.gpu)
    return devices.explain_no_residual_unit(float(f"{major}.{minor}"))


def _explain_no_cinn(group: ProcessGroup) -> str:
    """Name the cases in which Paddle would leave CINN out without a word."""
    if not group.has_gpu:
        return "needs a GPU"
    if not paddle.is_compiled_with_cinn():
        return "needs a build of Paddle that has CINN"
    if not ENV_ENABLE_CINN_IN_DY2ST.get():
        return "is switched off by the variable ENABLE_CINN_IN_DY2ST"
    return ""


def create_objective(backend: str, network: ResNet, label_smoothing: float) -> Any:
    """Return the network's `Objective` in the form in which the back end runs it."""
    model: paddle.nn.Layer = network
    if backend in ("fused", "resunit"):
        model = FusedResNet(network, residual_units=backend == "resunit")
    objective = Objective(model, label_smoothing)
    if backend == "eager":
        return objective
    compiler: Any = "CINN" if backend == "cinn" else None
    return paddle.jit.to_static(objective, full_graph=True, backend=compiler)
