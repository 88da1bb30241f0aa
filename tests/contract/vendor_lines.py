"""The command lines of the vendors' READMEs, with `bash run.sh` in the place of their launchers."""

from typing import NamedTuple


class Line(NamedTuple):
    words: str
    small: str = ""  # flags that override the line's, for a CPU and little data
    shows: str = ""  # in what it prints
    status: int | None = 0  # None if it is too large to run, and is only read


def _paddle():
    data = "--device cpu --image-root photos --image-shape 3,32,32 --batch-size 4"
    small = f"{data} --num-of-class 4 --model-arch-name ResNet8 --nproc 1 --replicas 1"
    amp = "--amp --scale-loss 128.0 --use-dynamic-loss-scaling --data-layout NHWC"
    plain = f"{small} --amp=false --scale-loss=1 --use-dynamic-loss-scaling=false"
    dense, prefix = "checkpoint/ResNet8/0", "--model-prefix resnet_50_paddle"
    prune = (
        f"--from-pretrained-params {dense} {prefix} {amp} --asp --prune-model --mask-algo mask_1d"
    )
    timing = "--benchmark --benchmark-steps 100 --benchmark-warmup-steps 300"
    brief = "--benchmark-steps 2 --benchmark-warmup-steps 1"
    script = "scripts/training/train_resnet50"

    def once(name, epochs=1):
        return f"{plain} --epochs {epochs} --checkpoint-dir {name} --report-file {name}.json"

    yield Line(f"{script}_TF32_90E_DGXA100.sh", f"{small} --epochs 1", "val.top1")
    yield Line(f"{script}_AMP_90E_DGXA100.sh", once("amp"), "val.top1")
    yield Line(f"{script}_AMP_ASP_90E_DGXA100.sh {dense}", once("asp"), "val.top1")
    yield Line(f"{script}_AMP_QAT_10E_DGXA100.sh {dense}", once("qat"), "val.top1")
    yield Line(f"train.py --epochs 90 {amp}", once("own"), "val.top1")
    yield Line(f"train.py --epochs 90 {amp}", small, "--amp", status=2)
    resume = f"--from-checkpoint own/ResNet8/0 {prefix} --last-epoch-of-checkpoint 0"
    yield Line(f"train.py --epochs 90 {amp} {resume}", once("on", 2), "val.top1")
    start = f"--from-pretrained-params {dense} {prefix}"
    yield Line(f"train.py --epochs 90 {amp} {start}", once("warm"), "val.top1")
    yield Line(f"train.py --epochs 90 {prune}", once("pruned"), "val.top1")
    yield Line(
        f"train.py {start} --run-scope eval_only", f"{data} --report-file e.json", "val.top1"
    )
    for scope in ("train", "eval"):
        flags = f"{small} {brief} --report-file {scope}-time.json"
        yield Line(f"train.py --run-scope {scope}_only {timing}", flags, ".ips")
    serve = "inference.py --trt-inference-dir inference_tf32 --batch-size 256"
    serve += " --benchmark-steps 1024 --benchmark-warmup-steps 16 --trt-precision"
    yield Line(f"{serve} FP32", f"{data} {brief}", "eval_latency_avg")
    yield Line(f"{serve} FP16", f"{data} {brief}", "FP32", status=2)
    yield Line("export_model.py --trt-inference-dir out", "", "run.sh export", status=2)


def _vnet():
    folders = "--data_dir task --model_dir"
    small, brief = "--nproc 1 --batch_size 2", "--warmup_steps 1"
    once, both = f"{small} --train_epochs 1", "examples/vnet_train_and_evaluate.py"
    line = f"examples/vnet_train.py --gpus 8 --batch_size 260 --epochs 50 {folders} a --amp"
    yield Line(line, once, "total_loss")
    line = f"{both} --gpus 1 --batch_size 8 --base_lr 0.0001 --epochs 200 {folders} b"
    yield Line(line, once, "total_loss")
    yield Line(f"{both} --gpus 8 --batch_size 2 --epochs 320 {folders} c --amp", once, "_dice")
    yield Line(f"examples/vnet_predict.py {folders} a --batch_size 4 --amp", "", "predictions")
    for mode, gpus in (("train", 8), ("predict", 1)):
        line = f"examples/vnet_benchmark.py {folders} {mode} --mode {mode} --gpus {gpus}"
        yield Line(f"{line} --batch_size 16", f"{small} {brief}", "Throughput Avg")
    yield Line("export.py --to savedmodel --checkpoint_dir a", "", "saved_model")
    yield Line("export.py --to tftrt --savedmodel_dir saved_model", "", "--to onnx", status=2)


def _fixres():
    small = "--device cpu --batch 4 --input-size 64"
    scored, once = (
        f"{small} --imnet-path photos",
        f"{small} --imnet-path photos --num-tasks 1 --epochs 1",
    )
    line = "main_resnet50_scratch.py --batch 64 --num-tasks 8 --learning-rate 2e-2"
    yield Line(line, once, "Validation accuracy")
    line = "main_finetune.py --input-size 384 --architecture ResNet50 --epochs 56 --batch 64"
    line += " --num-tasks 8 --learning-rate 1e-3"
    yield Line(line, once, "--pretrained timm/resnet50", status=2)
    yield Line(line, f"{once} --resnet-weight-path ResNet50.pth", "Validation accuracy")
    line = "main_finetune.py --input-size 480 --architecture PNASNet --epochs 1 --batch 64"
    line += " --num-tasks 8 --learning-rate 1e-4"
    yield Line(line, f"{once} --resnet-weight-path PNASNet.pth --job-id p", "Validation accuracy")
    line = "main_finetune.py --input-size 320 --architecture IGAM_Resnext101_32x48d --epochs 1"
    yield Line(f"{line} --batch 8 --num-tasks 32 --learning-rate 1e-3", status=None)
    for name, size in {"ResNet50": 384, "PNASNet": 480, "IGAM_Resnext101_32x48d": 320}.items():
        status = None if name.startswith("IGAM") else 0
        network = f"--input-size {size} --architecture {name} --weight-path {name}.pth"
        yield Line(f"main_evaluate_imnet.py {network}", scored, "val_top1", status)
        line, flags = f"main_extract.py {network} --save-path {name}", "--dataset-path photos/val"
        yield Line(line, f"{small} {flags}", "", status)
        if status == 0:
            line = f"main_evaluate_softmax.py --architecture {name} --save-path {name}"
            yield Line(line, "", "Top-1 Accuracy")


def _slb():
    network = "--net_name resnet8 --train_image_size 16 --device_target CPU"
    small = f"{network} --epoch_size 4 --t_end_time 1 --batch_size 5"
    small += " --save_checkpoint_epochs 1 --warmup_epochs 0"
    places, first = "{app} mine.yaml cifar-10-batches-bin", "train/checkpoint/resnet-1_4.ckpt"
    alone, several = (
        f"scripts/run_{how}_train_gpu.sh {places}" for how in ("standalone", "distribute")
    )
    yield Line(alone, small, "loss is")
    yield Line(f"{alone} PRETRAINED {first}", f"{small} --output_path on", "loss is")
    yield Line(f"{alone} FP32 {first}", small, "--pretrained", status=2)
    yield Line(several, f"{small} --device_num 2", "loss is")
    line = f"scripts/run_eval_gpu.sh {{app}} mine.yaml cifar-10-verify-bin {first}"
    yield Line(line, network, "top_1_accuracy")
    yield Line(f"export.py --config_path mine.yaml --checkpoint_file_path {first}", network)


def _epl():
    small = "--device cpu --image_size 32 --batch_size 2 --steps 2 --class_num 10"
    for name in ("dp", "split"):
        line = f"epl-launch --num_workers 2 --gpu_per_worker 1 scripts/train_{name}.sh"
        yield Line(line, "", "--nproc 2", status=2)
        yield Line(f"scripts/train_{name}.sh --nproc 2", small, "loss")


LINES = {
    "paddle_resnet": [*_paddle()],
    "tensorflow_vnet": [*_vnet()],
    "pytorch_fixres_npu": [*_fixres()],
    "mindspore_slb": [*_slb()],
    "tensorflow_epl_resnet": [*_epl()],
}
