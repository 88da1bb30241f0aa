"""Weights from elsewhere: Golden Stick's checkpoints, the hub's files and other apps' exports."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, nn
from mindspore.common.dtype import QuantDtype
from mindspore_gs.quantization.slb import SlbQuantAwareTraining
from safetensors.numpy import save_file

from common.deploy import inference
from common.errors import UsageError
from common.images.transform import Transform, to_pixel_scale
from common.run import exports
from mindspore_slb import arguments, resolve
from mindspore_slb.config import Config
from mindspore_slb.deploy import weight_loader
from mindspore_slb.deploy.float_weights import read_torchvision_file
from mindspore_slb.engine import checkpointing, train_step
from mindspore_slb.modeling import networks, resnet, slb
from mindspore_slb.modeling.losses import SmoothedCrossEntropy
from mindspore_slb.modeling.parameters import assign, find_cells, load_parameters
from mindspore_slb.packed.slb_graph import FloatGraph
from tests import known_logits, parity
from tests.mindspore_slb import reference_network
from tests.mindspore_slb.commands.test_training import create_training
from tests.mindspore_slb.files import float_weights, smooth_images


def apply_golden_stick(network, bits, *, has_a8=False):
    algorithm = SlbQuantAwareTraining()
    algorithm.set_weight_quant_dtype(QuantDtype[f"INT{bits}"])
    algorithm.set_enable_act_quant(has_a8)
    return algorithm.apply(network)


@pytest.mark.parametrize(("is_reference", "bits"), [(True, 2), (False, 1)])
def test_golden_sticks_checkpoint_gives_its_logits_and_trains_on(
    group, sample, tmp_path, monkeypatch, is_reference, bits
):
    monkeypatch.chdir(tmp_path)  # Golden Stick writes code there
    plain = reference_network.Network(4) if is_reference else resnet.ResNet("resnet8", 4)
    theirs = apply_golden_stick(plain, bits)
    images = Tensor(smooth_images(8, 16))
    for norm in find_cells(theirs, nn.BatchNorm2d):  # small variances show a wrong epsilon
        assign(norm.gamma, np.full(norm.gamma.shape, 0.002, np.float32))
    optimizer = nn.Momentum(theirs.trainable_params(), 1e-4, 0.9)
    step = nn.TrainOneStepCell(nn.WithLossCell(theirs, SmoothedCrossEntropy(0.1)), optimizer)
    for _ in range(100):
        step.set_train()(images, Tensor(np.arange(8, dtype=np.int32) % 4))
    ms.save_checkpoint(step, "theirs.ckpt", append_dict={"epoch_num": 2, "step_num": 8})
    expected = theirs.set_train(False)(images).asnumpy()

    config, source = resolve.resolve_inference(Config(checkpoint=tmp_path / "theirs.ckpt"), print)
    assert (config.model, config.quant_type) == ("resnet8", f"W{bits}")
    ours = networks.build_for_inference(config, source.inference_weights)(images).asnumpy()
    np.testing.assert_allclose(ours, expected, atol=1e-4 * min(1, np.ptp(expected, axis=0).max()))

    run = create_training(group, sample, tmp_path, quant_type=f"W{bits}", pre_trained=source.path)
    checkpointing.start_from(run, weight_loader.load(run.config, print))
    np.testing.assert_array_equal(run.network.set_train(False)(images).asnumpy(), ours)
    trained = {f"moments.{parameter.name}" for parameter in run.network.trainable_params()}
    assert run.progress.next_epoch == 2 and run.optimizer_state.keys() == trained


def test_golden_sticks_a8_ranges_are_taken(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    theirs = apply_golden_stick(reference_network.Network(4), 4, has_a8=True)
    (last,) = (
        p
        for p in theirs.get_parameters()
        if "layer3.0.down" in p.name and p.name.endswith("_output_quantizer._float_max")
    )
    assign(last, np.float32([17]))
    ms.save_checkpoint(theirs, "theirs.ckpt")
    config, source = resolve.resolve_inference(Config(checkpoint=tmp_path / "theirs.ckpt"), print)
    ranges = (
        networks.build_for_inference(config, source.inference_weights)
        .blocks[2]
        .shortcut[0]
        .output_range
    )
    assert config.quant_type == "W4A8"
    assert [float(p) for p in (ranges.minimum, ranges.maximum, ranges.active)] == [-6, 17, 1]


@pytest.mark.release
def test_the_hubs_resnet50_gives_torchvisions_logits():
    config, source = resolve.resolve_inference(Config(pretrained=known_logits.PRETRAINED), print)
    logits = networks.build_for_inference(config, source.inference_weights)(
        Tensor(known_logits.tensor())
    )
    np.testing.assert_allclose(logits.asnumpy(), known_logits.logits(), atol=5e-4)


def write_fixres_export(folder, weights, std):
    """The manifest is that app's, and batch normalisation is folded, as in its ONNX file."""
    import onnxruntime

    def write(staging):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.optimized_model_filepath = str(staging / "model.onnx")
        onnxruntime.InferenceSession(FloatGraph(weights).build().SerializeToString(), options)

    transform = Transform(
        32, "resize_then_crop", 36, to_pixel_scale([0.485, 0.456, 0.406]), to_pixel_scale(std)
    )
    manifest = {"app": "pytorch_fixres_npu", "classes": list("abcd"), "weights_sha256": ""}
    exports.save(folder, write, manifest | inference.to_manifest(transform))
    return Config(pretrained=str(folder))


def test_another_apps_export_is_read_from_its_onnx_file_and_checked(tmp_path):
    weights = float_weights("resnet34")
    images = Tensor(smooth_images(2, 32))
    named = write_fixres_export(tmp_path / "usual", weights, [0.229, 0.224, 0.225])
    config, source = resolve.resolve_inference(named, print)
    assert (config.model, config.eval_image_size) == ("resnet34", 32)
    network = networks.build_for_inference(config, weights)
    expected = network(images).asnumpy()
    load_parameters(network, source.inference_weights)
    np.testing.assert_allclose(network(images).asnumpy(), expected, rtol=1e-3, atol=1e-4)
    with pytest.raises(UsageError, match="ImageNet's mean and deviation"):
        weight_loader.load_pretrained(write_fixres_export(tmp_path / "other", weights, [0.5] * 3))
    with pytest.raises(UsageError, match="not a ResNet-18"):
        weight_loader.load_pretrained(
            write_fixres_export(tmp_path / "tiny", float_weights(), [1] * 3)
        )


@pytest.mark.parametrize("has_heads", [False, True])
def test_a_resnet_with_heads_teaches_and_gives_no_weights(tmp_path, has_heads):
    manifest = {"app": "pytorch_fixres_npu", "classes": list("ab"), "weights_sha256": ""}
    manifest |= {"network": {"model": "ResNet18"}, "has_heads": has_heads}
    manifest |= inference.to_manifest(Transform(32, "whole", 32, [0] * 3, [1] * 3))
    exports.save(tmp_path, lambda staging: None, manifest)
    config = arguments.configure(flags={"pretrained": str(tmp_path)})
    assert config.teacher == (tmp_path if has_heads else None)


def test_from_torchvisions_weights_three_updates_are_those_of_the_other_frameworks(tmp_path):
    config = Config(quant_type="float", weight_decay=0, use_label_smooth=False)
    first = parity.first_weights()
    save_file(first, tmp_path / "first")
    network = networks.build_for_training(config, parity.CLASSES)
    renamed = read_torchvision_file(tmp_path / "first")
    load_parameters(network, renamed, strict=False)
    train = train_step.build_model(config, network, parity.RATE).train_network.set_train()
    batches = zip(parity.IMAGES.transpose(0, 1, 4, 2, 3), parity.LABELS.astype("i4"), strict=True)
    losses = [float(train(Tensor(images.copy()), Tensor(labels))) for images, labels in batches]
    last = {
        renamed[n].tobytes(): values
        for n, values in slb.hard_weights(network).items()
        if n in renamed
    }
    parity.check(losses, {name: last[values.tobytes()] for name, values in first.items()})
