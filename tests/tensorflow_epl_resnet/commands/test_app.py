"""The network, the reference's scripts and the app's flags."""

import json
import math
import re
import shutil
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf

from common.errors import UsageError
from common.metrics import weights_sha256
from tensorflow_epl_resnet import arguments, parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import optimizers
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import gradients
from tests.contract.apps import APPS
from tests.contract.driver import Command, checkpoints, free_master, summary

SMALL = ("--depth", 8, "--image_size", 16, "--batch_size", 4, "--class_num", 101)


def test_resnet50_is_slims_and_zero_halves_its_state():
    parallel.init()
    backbone, classifier = resnet.create(Config(), 10000)
    sizes = [math.prod(variable.shape) for variable in backbone.trainable_variables]
    assert sum(sizes) == 23_508_032  # as torchvision's without its classifier
    strided = [unit.name for unit in backbone.units if unit.stride == 2]
    assert strided == ["block1_unit3", "block2_unit4", "block3_unit6"]
    projected = [unit.name for unit in backbone.units if unit.shortcut is not None]
    assert projected == [f"block{stage}_unit1" for stage in (1, 2, 3, 4)]
    sizes += [math.prod(variable.shape) for variable in classifier.trainable_variables]
    assert max(
        sum(sizes[i] for i in indices) for indices in gradients.assign_owners(sizes, 2)
    ) < 0.501 * sum(sizes)


def test_the_fused_layer_is_keras_convolution_and_batch_normalisation():
    parallel.init()
    x = np.random.default_rng(0).standard_normal((64, 8, 8, 3), np.float32) + 1
    ours = resnet.ConvBn(4, 3, 2, 0.9, "ours")
    ours(x)
    conv = keras.layers.Conv2D(4, 3, 2, use_bias=False)
    norm = keras.layers.BatchNormalization(momentum=0.9, epsilon=1e-5)
    theirs = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.ZeroPadding2D(1), conv, norm])
    conv.kernel.assign(ours.kernel)
    for training in (True, False):
        np.testing.assert_allclose(
            ours(x, training=training), theirs(x, training=training), atol=2e-3
        )


def test_the_rate_warms_up_and_only_kernels_decay():
    config = Config(optimizer="sgd", epochs=5, warmup_epochs=1, schedule="cosine", weight_decay=1)
    optimizer = optimizers.create_optimizer(config, steps_per_epoch=10)
    variables = [keras.Variable(1.0, name=name) for name in ("kernel", "gamma")]
    optimizer.build(variables)
    rates = []
    for done in (5, 10, 30):
        optimizer.iterations.assign(done)
        rates.append(float(optimizer.learning_rate))
    assert rates == pytest.approx([0.005, 0.01, 0.005])
    optimizer.apply([tf.zeros(())] * 2, variables)
    assert [float(variable) for variable in variables] == pytest.approx([0.995, 1])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "flags", "named"),
    [
        (
            "dp",
            ("--gc", "--amp", "--zero"),
            "AMP: resnet/stem/conv1 computes in float16, weights in float32",
        ),
        ("split", (), "split classifier"),
    ],
)
def test_the_references_scripts_finish_with_its_lines(shell, tmp_path, script, flags, named):
    text = shell(f"scripts/train_{script}.sh", *flags, *SMALL, "--nproc", 2).stdout
    assert re.findall(r"^\[Iteration (\d+) \], Time: [\d.]+ \.$", text, re.M) == list(
        map(str, range(20))
    )
    losses = [float(loss) for loss in re.findall(r"^loss (.*)$", text, re.M)]
    assert losses[0] == pytest.approx(math.log(101), abs=0.7)
    assert named in text and text.endswith("[Finished]\n")
    assert not list(tmp_path.iterdir())


def test_absls_spellings_and_epls_variables(monkeypatch):
    monkeypatch.setenv("EPL_ZERO_LEVEL", "v0")
    monkeypatch.setenv("EPL_GRADIENT_CHECKPOINT_TYPE", "collection")
    command, config, _ = arguments.read(["--amp", "--nogc"], "resnet_dp.py")
    assert (command, config.zero_level, config.gradient_checkpoint_type) == ("mock", "v0", None)
    assert (config.amp_level, config.amp_loss_scale, config.amp_debug_log) == ("o1", "10000", True)
    _, config, _ = arguments.read(["--zero", "--gc=False", "--amp=false"], "resnet_split.py")
    assert (config.zero_level, config.split, config.amp_level) == ("v1", True, None)
    with pytest.raises(UsageError, match="without --amp"):
        arguments.read(["--amp-loss-scale", "8"], "resnet_dp.py")


@pytest.mark.release
def test_a_worker_of_tf_config_does_not_wait_for_ever(shell):
    cluster = {"cluster": {"worker": [free_master(), free_master()]}}
    described = json.dumps(cluster | {"task": {"type": "worker", "index": 0}})
    words = ("run.sh", "resnet_dp.py", "--rank-timeout", 1)
    assert "not every worker arrived" in shell(*words, status=-9, TF_CONFIG=described).stderr
    described = json.dumps(cluster | {"task": {"type": "worker", "index": 2}})
    assert "TF_CONFIG must be" in shell(*words, status=2, TF_CONFIG=described).stderr


@pytest.mark.slow
def test_amp_and_split_train_score_and_start_another_run(shell, sample, tmp_path):
    flags = ("train", "--recipe", "demo", "--data", sample, "--epochs", 1, "--batch-size", 2)
    shell("run.sh", *flags, "--amp", "--amp-loss-scale", "dynamic", "--split", "--nproc", 2)
    run = tmp_path / "runs" / "demo"
    assert summary(run)["skipped_steps"] < 5
    reader = tf.train.load_checkpoint(str(checkpoints(run)[-1] / "model.ckpt"))
    names = [name for name in reader.get_variable_to_shape_map() if name.startswith("network/")]
    digest = weights_sha256({name: reader.get_tensor(name) for name in names})
    assert summary(run)["weights_sha256"] == digest
    shell("run.sh", "eval", "--checkpoint", run / "export", "--out", "scored")
    assert summary(tmp_path / "scored")["metrics"] == pytest.approx(summary(run)["metrics"], 1e-5)
    text = shell("run.sh", *flags, "--checkpoint", run, "--class-num", 6, "--out", "more").stdout
    assert "with a new classifier" in text


@pytest.mark.release
def test_compare_prints_a_row_for_each_switch(shell):
    words = ("benchmark", "--compare", "--rows", "zero", "--nproc", 2, "--benchmark-steps", 1)
    text = shell("run.sh", *words, *SMALL).stdout
    off, zero = (line.split() for line in text.splitlines()[-2:])
    assert (off[0], zero[0]) == ("off", "zero")
    assert float(zero[5]) / float(off[5]) == pytest.approx(0.5, abs=0.05)


@pytest.mark.release
def test_a_killed_pipeline_resumes_with_or_without_its_stages(shell, sample, tmp_path):
    words = ("train", "--recipe", "demo", "--data", sample, "--batch-size", 4, "--epochs", 6)
    words += ("--pipeline-num-micro-batch", 2)
    stages = ("--nproc", 2, "--auto-auto-parallel", "true", "--pipeline-num-stages", 2)
    (app,) = (app for app in APPS if app.name == "tensorflow_epl_resnet")
    killed = Command(app, (*words, *stages, "--out", "staged"), tmp_path)
    killed.wait_for_checkpoint(tmp_path / "staged")
    killed.process.kill()
    killed.finish(-signal.SIGKILL)
    shutil.copytree(tmp_path / "staged", tmp_path / "plain", symlinks=True)
    assert " of 6" in shell("run.sh", *words, *stages, "--out", "staged").stdout
    assert " of 6" in shell("run.sh", *words, "--out", "plain").stdout
    staged, plain = (
        app.read_weights(next(checkpoints(tmp_path / name)[-1].glob("*.data-*")))
        for name in ("staged", "plain")
    )
    assert staged.keys() == plain.keys()
    for name, values in plain.items():
        np.testing.assert_allclose(staged[name], values, atol=1e-3, err_msg=name)
