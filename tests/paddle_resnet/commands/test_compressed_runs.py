"""A dense run, then --asp with --qat on two processes, then what users do with the result."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from paddle_resnet import FOLDER
from paddle_resnet.cli import main
from paddle_resnet.commands import inference, inference_config
from paddle_resnet.deploy import weight_files
from paddle_resnet.modeling import sparsity
from tests.contract.driver import summary
from tests.paddle_resnet.commands.test_reference import records


@pytest.fixture(scope="module")
def runs(sample, tmp_path_factory):
    home = tmp_path_factory.mktemp("compressed")
    base = f"train --data {sample} --device cpu --batch-size 5 --replicas 2 --warmup-epochs 0"
    dense = f"{base} --model-arch-name ResNet8 --image-shape 4,16,16 --epochs 1 --lr 0.01"
    assert main(f"{dense} --out {home}/dense".split()) == 0
    both = f"{base} --checkpoint {home}/dense --asp --prune-model --qat --epochs 2 --lr 0.001"
    on_two = f"{both} --nproc 2 --out {home}/two".split()
    subprocess.run([sys.executable, FOLDER / "__main__.py", *on_two], check=True)
    assert main(f"{both} --out {home}/one".split()) == 0
    return home, base, both


def weights(run):
    return weight_files.read_params(run / "ResNet8/1/resnet_50_paddle.pdparams")[1]


def test_two_processes_have_the_masks_ranges_and_weights_of_one(runs):
    one, two = weights(runs[0] / "one"), weights(runs[0] / "two")
    assert sparsity.has_pattern(two) and "round_data.range" in two
    for name, values in one.items():
        np.testing.assert_array_equal(two[name] == 0, values == 0)
        np.testing.assert_allclose(two[name], values, rtol=0.02, atol=2e-3, err_msg=name)


def test_a_resumed_run_ends_with_the_same_weights(runs, run):
    home, _, both = runs
    shutil.copytree(home / "one", "cut")
    shutil.rmtree("cut/ResNet8/1")
    assert "Resuming" in run(f"{both} --out cut")
    assert summary(Path("cut"))["weights_sha256"] == summary(home / "one")["weights_sha256"]


@pytest.mark.parametrize("name", ["ResNet8.onnx", "ResNet8.int8.onnx"])
def test_the_exported_files_have_the_pattern(runs, name):
    graph = onnx.load(runs[0] / "two/export" / name).graph
    tensors = [*graph.initializer, *(a.t for n in graph.node for a in n.attribute if a.t.dims)]
    arrays = {str(n): onnx.numpy_helper.to_array(tensor) for n, tensor in enumerate(tensors)}
    assert len(sparsity.select_prunable(arrays)) == 9 and sparsity.has_pattern(arrays)


def test_the_score_is_the_int8_files_in_every_command(runs, run):
    two = runs[0] / "two"
    scored = summary(two)
    assert scored["scored_from"] == "ResNet8.int8.onnx"
    assert scored["bytes"]["ResNet8.int8.onnx"] <= 0.3 * scored["bytes"]["ResNet8.onnx"]
    run(f"eval --checkpoint {two}/export --device cpu --out file")
    assert summary(Path("file"))["metrics"] == pytest.approx(scored["metrics"])
    run(f"eval --checkpoint {two} --device cpu --out layers")
    assert summary(Path("layers"))["metrics"] == pytest.approx(scored["checkpoint_metrics"], 0.01)
    run(f"inference --inference-dir {two} --device cpu --precision INT8 --batch-size 5")
    report = records("inference.json")[-1]["data"]
    assert (report["accuracy"], report["batch_size"]) == (scored["metrics"]["top1"], 5)
    assert {"throughput", "eval_latency_avg", "eval_latency_p95"} <= report.keys()
    run(f"export --checkpoint {two} --out again")
    manifest = json.loads(Path("again/export/manifest.json").read_text())
    assert "ResNet8.int8.onnx" in manifest["files"]


def test_a_comparison_times_each_engine_at_each_batch(runs, run):
    run(f"inference --inference-dir {runs[0]}/one --device cpu --compare 1 3 --benchmark-steps 2")
    rows = [record["data"] for record in records("inference.json")[1:]]
    timed = [(row["batch_size"], row["engine"], row["precision"]) for row in rows]
    assert timed == [(batch, *way) for batch in (1, 3) for way in inference.CPU_BACKENDS]
    assert not any("accuracy" in row for row in rows)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--precision FP16", "does not run on a CPU"),
        ("--engine tensorrt", "does not run on a CPU"),
        ("--precision INT8", "Train with --qat"),
        ("--use-calib-mode true", "--use-calib-mode"),
        ("--crop-size 24", "takes 16 px"),
        ("--inference-dir gone", "holds no export"),
    ],
)
def test_inference_refuses_what_it_cannot_run(runs, run, flags, message):
    assert message in run(f"inference --inference-dir {runs[0]}/dense --device cpu {flags}", 2)


def test_asp_alone_needs_sparse_weights_and_keeps_their_masks(runs, run):
    home, base, _ = runs
    assert "Add --prune-model" in run(f"{base} --checkpoint {home}/dense --asp --out a", 2)
    run(f"{base} --checkpoint {home}/one --asp --epochs 2 --lr 0.001 --out b")
    before, after = weights(home / "one"), weights(Path("b"))
    assert "round_data.range" not in after
    for name, values in sparsity.select_prunable(after).items():
        np.testing.assert_array_equal(values == 0, before[name] == 0)


def test_the_references_flags_reach_tensorrt():
    config = inference_config.read(
        ["--device", "1", "--trt-workspace-size", "9", "--use-static", "true"]
    )
    options = inference.build_tensorrt_options(config, "INT8", "abc")
    assert (options["device_id"], options["trt_max_workspace_size"]) == (1, 9)
    assert options["trt_int8_enable"] and options["trt_engine_cache_enable"]
    assert options["trt_profile_max_shapes"] == "data:256x4x224x224"


def test_a_parents_frozen_stages_stay_dense_and_unchanged_also_after_resuming(runs, run):
    home, base, _ = runs
    run(f"{base} --checkpoint {home}/dense --frozen-stages 2 --epochs 2 --lr 0.01 --out parent")
    child = f"{base} --checkpoint parent --asp --prune-model --qat --epochs 2 --lr 0.01 --out child"
    run(child)
    shutil.rmtree("child/ResNet8/1")
    assert "Resuming" in run(child)
    before, after = weights(Path("parent")), weights(Path("child"))
    last = {name: values for name, values in after.items() if name.startswith(("layer3", "fc"))}
    assert sparsity.has_pattern(last) and after["layer1.0.round1.range"] > 0
    assert all(np.array_equal(before[name], after[name]) for name in before.keys() - last.keys())


def test_the_plan_states_a_learning_rate_of_zero(runs, run):
    home, base, _ = runs
    printed = run(f"{base} --checkpoint {home}/dense --budget 0.1 --lr 0 --out still")
    assert "at a learning rate of 0," in printed
