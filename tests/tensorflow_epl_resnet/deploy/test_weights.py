"""The hub's weights in this network, and this network in ONNX."""

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import save_file

from common.errors import UsageError
from common.images.tuning.pretrained import fetch_pretrained
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.deploy import onnx_file, torchvision_weights
from tensorflow_epl_resnet.engine import strategies
from tensorflow_epl_resnet.modeling import resnet
from tests import known_logits, parity


def test_the_pretrained_resnet50_gives_torchvisions_logits(real_data):
    model, arrays = torchvision_weights.read(fetch_pretrained(known_logits.PRETRAINED))
    backbone = resnet.create_float32_backbone(Config(model=model, resnet_version="torchvision"))
    torchvision_weights.load(backbone, arrays)
    pixels = known_logits.tensor().transpose(0, 2, 3, 1) * resnet.PIXEL_STD + resnet.PIXEL_MEAN
    logits = backbone(pixels).numpy() @ arrays["fc.weight"].T + arrays["fc.bias"]
    np.testing.assert_allclose(logits, known_logits.logits(), rtol=0, atol=5e-4)


def test_weights_of_another_network_are_refused(tmp_path):
    save_file({"layer1.0.weight": np.zeros(3, np.float32)}, tmp_path / "other.safetensors")
    with pytest.raises(UsageError, match="does not hold one of resnet50"):
        torchvision_weights.read(tmp_path / "other.safetensors")


@pytest.mark.parametrize(("version", "side"), [("slim", 32), ("slim", 30), ("torchvision", 32)])
def test_the_onnx_file_pads_and_strides_as_the_network(version, side):
    parallel.init()
    backbone, classifier = resnet.create(Config(model="resnet18", resnet_version=version), 3)
    pixels = 255 * np.random.default_rng(0).random((2, side, side, 3), np.float32)
    session = onnxruntime.InferenceSession(onnx_file.build(backbone, classifier, side))
    (logits,) = session.run(None, {"images": pixels.transpose(0, 3, 1, 2)})
    np.testing.assert_allclose(
        logits, classifier.compute_logits(backbone(pixels)), rtol=1e-3, atol=1e-3
    )


def test_from_torchvisions_weights_three_updates_are_those_of_the_other_frameworks():
    parallel.init()
    sgd = {"optimizer": "sgd", "lr": parity.RATE, "weight_decay": 0}
    config = Config(model="resnet18", resnet_version="torchvision", batch_size=8, **sgd)
    trainer, first = strategies.build_trainer(config, parity.CLASSES), parity.first_weights()
    variables = {"fc.weight": trainer.loss.kernel, "fc.bias": trainer.loss.bias}
    by_name = torchvision_weights.name_variables(trainer.model)
    variables |= {name: variable for name, variable in by_name.items() if variable.trainable}
    for name, values in first.items():
        variables[name].assign(values.transpose(2, 3, 1, 0) if values.ndim == 4 else values)
    losses = [
        float(trainer.step(*batch))
        for batch in zip(parity.PIXELS, parity.LABELS.astype("i4"), strict=True)
    ]
    last = {name: variable.numpy() for name, variable in variables.items()}
    parity.check(
        losses, {n: w.transpose(3, 2, 0, 1) if w.ndim == 4 else w for n, w in last.items()}
    )
