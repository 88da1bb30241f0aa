"""The published recipes that take long: their settings, and the classifiers' first steps."""

import importlib
import math

import pytest

from tests.contract.conftest import UNDER_TEST
from tests.contract.driver import log_records, wait_until
from tests.devices import DEVICE
from tests.known_logits import PRETRAINED
from tools import results

# As the vendors' scripts, configuration files and READMEs state them.
NVIDIA = {"model": "ResNet50", "epochs": 90, "replicas": 8, "batch_size": 256}
NVIDIA |= {"lr": 0.256, "momentum": 0.875, "weight_decay": 3.0517578125e-05, "warmup_epochs": 5}
NVIDIA |= {"label_smoothing": 0.1, "bn_weight_decay": False, "image_size": 224, "resize_short": 256}
AMP = NVIDIA | {"amp": True, "scale_loss": 128, "use_dynamic_loss_scaling": True}
AMP |= {"data_layout": "NHWC"}
FIXRES = {"model": "ResNet50", "replicas": 8, "batch_size": 64, "momentum": 0.9}
FIXRES |= {"weight_decay": 1e-4, "resize": "height", "schedule": "step", "step_epochs": 30}
FINETUNE = FIXRES | {"stage": "finetune", "image_size": 384, "lr": 1e-3}
TORCHVISION = {"epochs": 600, "replicas": 8, "batch_size": 128, "lr": 0.5 * 64 / 1024}
TORCHVISION |= {"schedule": "cosine", "warmup_epochs": 5, "weight_decay": 2e-5, "repeats": 4}
TORCHVISION |= {"label_smoothing": 0.1, "mixup": 0.2, "cutmix": 1, "random_erasing": 0.1}
TORCHVISION |= {"trivial_augment": True, "bn_weight_decay": False, "train_size": 176}
HUAWEI = {"model": "resnet18", "optimizer": "Momentum", "momentum": 0.9, "weight_decay": 1e-4}
HUAWEI |= {"loss_scale": 1024, "epochs": 100, "label_smooth_factor": 0.1, "t_start_val": 1}
HUAWEI |= {"image_size": 224, "search": "scores"}
CIFAR = {"replicas": 8, "batch_size": 32, "schedule": "poly", "warmup_epochs": 5, "lr_init": 0.01}
CIFAR |= {"lr": 0.1, "t_start_time": 0.2, "t_end_time": 0.6, "t_factor": 1.2}
IMAGENET = {
    "replicas": 8,
    "batch_size": 192,
    "schedule": "linear",
    "warmup_epochs": 2,
    "lr_init": 0,
}
IMAGENET |= {"lr": 0.8, "lr_end": 0, "t_start_time": 0.4, "t_end_time": 0.9, "t_factor": 1.12}
IMAGENET |= {"class_num": 1001, "dense_init": "TruncatedNormal"}
SLB = {"W4": (0.9534, 0.6858), "W2": (0.9503, 0.6840), "W1": (0.9485, 0.6653)}
SLB |= {"W4A8": (0.9493, 0.6810), "W2A8": (0.9463, 0.6792), "W1A8": (0.9450, 0.6590)}
WITH_BN = {"W4": (0.9537, 0.6865), "W2": (0.9510, 0.6842), "W1": (0.9491, 0.6675)}
WITH_BN |= {"W4A8": (0.9502, 0.6817), "W2A8": (0.9473, 0.6806), "W1A8": (0.9466, 0.6609)}
RESNEXT = FINETUNE | {
    "model": "ResNeXt101_32x48d",
    "image_size": 320,
    "replicas": 32,
    "batch_size": 8,
}
PNASNET = FINETUNE | {"model": "pnasnet5large", "image_size": 480, "epochs": 1, "lr": 1e-4}
PNASNET |= {"interpolation": "bilinear", "crop_fraction": 0.875}
VNET = {"train_split": 0.9, "shuffle_split": False, "batch_size": 2, "base_lr": 1e-4}
VNET |= {"augment": True, "gradient_clipping": "none"}

STATED = {
    "tensorflow_vnet": {
        "published": (0.8537, VNET | {"epochs": 80}),
        "published-horovod": (0.8409, VNET | {"epochs": 320, "replicas": 8, "engine": "horovod"}),
    },
    "paddle_resnet": {
        "imagenet-tf32": (0.7691, NVIDIA | {"amp": False}),
        "imagenet-amp": (0.7693, AMP),
        "imagenet-amp-asp": (0.7672, AMP | {"prune_model": True, "mask_algo": "mask_1d"}),
        "imagenet-amp-qat": (None, AMP | {"qat": True, "epochs": 10, "lr": 0.00005}),
    },
    "pytorch_fixres_npu": {
        "imagenet": (0.770, FIXRES | {"epochs": 120, "lr": 0.02, "repeats": 3}),
        "imagenet-finetune-v1": (0.790, FINETUNE | {"epochs": 56, "transform": "v1"}),
        "imagenet-finetune-v2": (0.791, FINETUNE | {"epochs": 31, "transform": "v2"}),
        "imagenet-cutmix-v2": (
            0.798,
            FINETUNE | {"image_size": 320, "epochs": 11, "transform": "v2"},
        ),
        "imagenet-pnasnet": (0.837, PNASNET),
        "imagenet-resnext-v1": (0.863, RESNEXT | {"epochs": 1, "transform": "v1"}),
        "imagenet-resnext-v2": (0.864, RESNEXT | {"epochs": 11, "transform": "v2", "lr": 1e-4}),
        "imagenet-torchvision-v2": (0.80858, TORCHVISION),
    },
    "mindspore_slb": {
        f"{data}-{kind.lower()}{ending}": (
            top1,
            HUAWEI | own | {"quant_type": kind, "enable_bn_calibration": bool(ending)},
        )
        for ending, by_kind in (("", SLB), ("-bn", WITH_BN))
        for kind, figures in by_kind.items()
        for data, own, top1 in zip(("cifar10", "imagenet"), (CIFAR, IMAGENET), figures, strict=True)
    },
}
WITHOUT_AMP = ["--amp=false", "--scale-loss=1", "--use-dynamic-loss-scaling=false"]  # on a CPU
NOT_STEPPED = ("-bn", "-pnasnet", "-resnext-v1", "-resnext-v2")  # alike, or with large weights
NOT_STEPPED += ("published", "published-horovod")  # V-Net's, which need no pretrained weights
CASES = [(app.name, recipe) for app in UNDER_TEST for recipe in STATED.get(app.name, ())]


def read(app, recipe):
    arguments = importlib.import_module(f"{app}.arguments")
    return arguments.read(["train", "--recipe", recipe, "--data", "x"])[1]


def test_every_recipe_that_has_not_been_run_is_listed():
    unrun = [one for one in results.read_recipes() if one.expected and not one.summaries]
    assert unrun and [one.name for one in unrun if one.name not in STATED[one.app]] == []


@pytest.mark.parametrize(("app", "recipe"), CASES)
def test_the_settings_are_the_vendors(app, recipe):
    config, (score, stated) = read(app, recipe), STATED[app][recipe]
    assert {name: getattr(config, name) for name in stated} == stated
    expected_scores = list(config.expected.metrics.values()) if config.expected else [None]
    assert expected_scores == [score]


@pytest.mark.release
@pytest.mark.parametrize(("app", "recipe"), [c for c in CASES if not c[1].endswith(NOT_STEPPED)])
def test_the_first_steps_run_with_a_small_batch(driver, real_data, tmp_path, app, recipe):
    config, flags = read(app, recipe), ["--batch-size", 2]
    flags += ["--pretrained", PRETRAINED] if config.checkpoint else []
    flags += WITHOUT_AMP if getattr(config, "amp", False) and DEVICE == "cpu" else []
    flags += ["--replicas", 1] + ([] if app == "mindspore_slb" else ["--print-interval", 1])
    command = "finetune" if getattr(config, "is_finetune", False) else "train"
    run = driver.start(
        command, "--recipe", recipe, "--data", driver.data, "--out", tmp_path, *flags
    )

    def losses():
        is_whole = (log := tmp_path / "log.json").exists() and log.read_bytes().endswith(b"\n")
        steps = (
            [r["data"] for r in log_records(tmp_path) if len(r["step"]) == 2] if is_whole else []
        )
        return [data["train.loss"] for data in steps if "train.loss" in data]

    wait_until(lambda: len(losses()) >= 2 or run.process.poll() is not None, seconds=240)
    assert run.process.poll() is None, run.process.communicate()
    driver.end_all()
    assert all(0 < loss < math.inf for loss in losses())
