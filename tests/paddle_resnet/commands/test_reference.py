"""train.py, its flags and its scripts keep the reference's meaning."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from paddle_resnet import FOLDER, arguments
from paddle_resnet.commands import inference_config
from paddle_resnet.distributed import devices
from tests.contract.driver import summary


def records(path):
    return [json.loads(line[5:]) for line in Path(path).read_text().splitlines()]


def keys(mode, names):
    return {f"{mode}.{name}" for name in names.split()}


def test_default_paths_log_keys_and_intervals(run, tiny):
    intervals = "--epochs 6 --save-interval 3 --eval-interval 4 --print-interval 2"
    run(f"train.py {tiny} {intervals} --replicas 2 --warmup-epochs 1")
    assert Path("inference/ResNet8.pdiparams").exists()
    assert Path("checkpoint/ResNet8/5/resnet_50_paddle.pdopt").exists()
    parameters, step, *rest = records("train.json")
    expected = {"lr": 0.02, "image_channel": 3, "start_epoch": 0, "dali_random_seed": 42}
    assert expected.items() <= parameters["data"].items()
    times = "data_time compute_time batch_time ips"
    assert (step["step"], set(step["data"])) == (
        [0, 2],
        keys("train", f"loss top1 top5 lr {times}"),
    )
    scored = {
        r["step"][0]: r["data"] for r in rest if len(r["step"]) == 1 and "val.ips" in r["data"]
    }
    assert list(scored) == [0, 4, 5]
    assert set(scored[5]) == keys("val", "loss top1 top5 epoch_time ips")
    assert scored[5]["val.epoch_time"].endswith(" s,")
    assert (rest[-1]["step"], rest[-1]["data"]) == ([], scored[5])
    best = max(scored, key=lambda epoch: scored[epoch]["val.top1"])
    assert {int(p.name) for p in Path("checkpoint/ResNet8").iterdir()} == {0, 3, 4, 5, best}


def test_from_checkpoint_goes_on_with_the_next_epoch(run, tiny):
    run(f"train {tiny} --out whole")
    run(f"train {tiny} --out rest --from-checkpoint whole/ResNet8/0 --last-epoch-of-checkpoint 0")
    assert summary(Path("rest"))["weights_sha256"] == summary(Path("whole"))["weights_sha256"]
    resume = "--from-checkpoint whole/ResNet8 --last-epoch-of-checkpoint auto"
    assert "already finished" in run(f"train {tiny} --out whole {resume}")


def test_scopes_and_benchmarks_leave_the_run_alone(run, tiny):
    assert "val.top1" not in run(f"train.py {tiny} --run-scope train_only")
    files = [*Path("checkpoint").rglob("*.*"), *Path("inference").iterdir()]
    before = [path.stat().st_mtime_ns for path in files]
    timing = "--benchmark --benchmark-steps 9 --benchmark-warmup-steps 1"
    run(f"train.py {tiny} --run-scope train_only {timing}")
    assert set(records("train.json")[-1]["data"]) == {"train.ips"}
    run(f"train.py {tiny} --run-scope eval_only {timing}")
    assert keys("val", "ips latency_avg latency_p99") <= records("train.json")[-1]["data"].keys()
    run(f"train.py {tiny} --run-scope eval_only --from-pretrained-params checkpoint/ResNet8/1")
    assert "val.top1" in records("train.json")[-1]["data"]
    assert [path.stat().st_mtime_ns for path in files] == before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--amp", "--amp needs a GPU"),
        ("--scale-loss 128", "--scale-loss has no effect without --amp"),
        ("--crop-size 24", "agree with --image-size"),
        ("--optimizer Mom", "one of Momentum"),
        ("--benchmark", "--run-scope"),
        ("--from-checkpoint a --from-pretrained-params b", "exclude each other"),
        ("--from-checkpoint . --last-epoch-of-checkpoint auto", "holds no checkpoint"),
        ("--run-scope eval_only", "does not exist"),
        ("--num-of-class 3", "there are 4 classes"),
        ("--asp", "--asp starts from trained weights"),
        ("--qat --from-pretrained-params gone", "does not exist"),
        ("--prune-model", "--prune-model has no effect without --asp"),
        ("--weight-bits 7", "--weight-bits has no effect without --qat"),
    ],
)
def test_the_references_silent_faults_are_errors(run, tiny, flags, message):
    assert message in run(f"train.py {tiny} {flags}", status=2)


def test_an_absent_gpu_is_named(run, tiny):
    if devices.count_gpus():
        pytest.skip("there is a GPU")
    assert "--device cuda" in run(f"train {tiny} --device cuda", status=2)


def words_of(script, *flags):
    env = os.environ | {"PYTHON": "echo"}
    command = ["bash", FOLDER / "scripts" / script, *flags]
    return subprocess.check_output(command, env=env, text=True).split()[1:]


def test_the_scripts_chain_from_the_dense_run_and_write_elsewhere():
    names = {"dense": "90E", "asp": "ASP_90E", "qat": "QAT_10E"}
    scripts = {kind: f"training/train_resnet50_AMP_{n}_DGXA100.sh" for kind, n in names.items()}
    dense, asp, qat = (arguments.read(words_of(s), reference=True)[1] for s in scripts.values())
    assert asp.checkpoint == qat.checkpoint == dense.out / "ResNet50" / str(dense.epochs - 1)
    places = [p for c in (dense, asp, qat) for p in (c.out, c.inference_dir, c.report_file)]
    assert len(set(places)) == 9
    assert (asp.asp, asp.prune_model, asp.expected.metrics) == (True, True, {"top1": 0.7672})
    assert (qat.qat, qat.epochs, qat.lr * qat.replicas) == (True, 10, 4e-4)
    _, other, _ = arguments.read(
        words_of(scripts["qat"], "/a", "b", "--nproc", "1"), reference=True
    )
    assert (other.checkpoint, other.model_prefix, other.nproc) == (Path("/a"), "b", 1)
    for name, trained, precision in (("AMP", dense, "FP16"), ("QAT", qat, "INT8")):
        served = inference_config.read(words_of(f"inference/infer_resnet50_{name}.sh"))
        assert (served.inference_dir, served.precision) == (trained.inference_dir, precision)


@pytest.mark.parametrize(("name", "amp", "top1"), [("TF32", False, 0.7691), ("AMP", True, 0.7693)])
def test_the_launch_scripts_ask_for_the_published_training(name, amp, top1):
    words = words_of(f"training/train_resnet50_{name}_90E_DGXA100.sh", "--nproc", "1")
    _, config, _ = arguments.read(words, reference=True)
    assert (config.nproc, config.replicas, config.batch_size, config.lr) == (1, 8, 256, 0.256)
    assert (config.epochs, config.image_shape, config.data) == (
        90,
        (4, 224, 224),
        Path("/imagenet"),
    )
    assert (config.amp, config.use_dynamic_loss_scaling) == (amp, amp)
    assert (config.scale_loss, config.data_layout) == ((128, "NHWC") if amp else (1, "NCHW"))
    assert config.inference_dir == Path.cwd() / f"inference_{name.lower()}"
    assert config.expected.metrics == {"top1": top1}


@pytest.mark.parametrize("recipe", sorted(path.stem for path in FOLDER.glob("recipes/*.yaml")))
def test_every_recipe_reads_and_flags_override_it(recipe):
    _, config, _ = arguments.read(
        ["train", "--recipe", recipe, "--data", "x", "--crop-size", "448"]
    )
    assert (config.out, config.dataset) == (Path.cwd() / "runs" / recipe, None)
    assert config.image_shape[1:] == (448, 448)
    assert config.resize_short == pytest.approx(448 if recipe == "own-data" else 512, abs=8)
