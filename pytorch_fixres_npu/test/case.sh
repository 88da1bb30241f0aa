#!/usr/bin/env bash
# One of the port's test cases: case.sh train|finetune|eval full|performance DEVICES --name=value...
# Takes --data_path, --pth_path, --device_id and --output_path; other flags go to the program.
# Runs in the active Python environment, or in PYTHON.
set -euo pipefail
here=$(CDPATH='' cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
stage=$1 length=$2 devices=$3
shift 3

fail() {
    echo "error: $*" >&2
    exit 2
}

data="" weights="" device=npu device_id=0 batch=64 output="$here/output" more=()
for word in "$@"; do
    case $word in
    --data_path=*) data=${word#*=} ;;
    --pth_path=*) weights=${word#*=} ;;
    --output_path=*) output=${word#*=} ;;
    --device=*) device=${word#*=} ;;
    --device_id=*) device_id=${word#*=} ;;
    --nproc=*) devices=${word#*=} ;;
    --batch=* | --batch[-_]size=*) batch=${word#*=} ;;
    *) more+=("$word") ;;
    esac
done
[[ -n $data ]] || fail "give --data_path=FOLDER, which holds train/ and val/."
[[ $devices$batch$device_id =~ ^[0-9]+$ ]] || fail "--nproc, --batch and --device_id take numbers."
[[ $stage != train || -z $weights ]] || fail "--pth_path has no effect on training from scratch."
if [[ $device == npu && ${etp_running_flag:-} != true ]]; then
    # shellcheck source=pytorch_fixres_npu/test/env_npu.sh
    source "$here/env_npu.sh"
fi

flags=(--imnet_path "$data" --device "$device" --batch "$batch" --nproc "$devices")
if ((devices == 1)); then
    device_id=${ASCEND_DEVICE_ID:-$device_id}
    flags+=(--local_rank "$device_id")
else
    device_id=0
fi
output+="/$device_id"
mkdir -p "$output"

if [[ $stage != train && -z $weights ]]; then
    # The stage before: a full run if there is one, else the latest performance run.
    runs=train_cache
    [[ $stage == finetune ]] || runs+=/finetune
    for found in "$runs"/{performance_*,full_*}/checkpoint.pth model_best.pth; do
        [[ ! -f $found ]] || weights=$found
    done
    [[ -n $weights ]] || fail "found no checkpoint in $runs. Run the stage before, or give --pth_path."
fi

# A full run has a fixed name, so it resumes; a performance run is always new.
job="full_${devices}p" epochs=120
[[ $stage == train ]] || epochs=60
[[ $length == full ]] || job="performance_$(date +%Y%m%d-%H%M%S)_$$" epochs=1
case $stage in
train)
    log=train noun=Training short=Train run="train_cache/$job"
    flags=(main_resnet50_scratch.py "${flags[@]}" --learning_rate 0.02)
    ;;
finetune)
    log=finetune noun=Finetuning short=Finetune run="train_cache/finetune/$job"
    flags=(main_finetune.py "${flags[@]}" --learning_rate 1e-3 --input_size 384)
    flags+=(--resnet_weight_path "$weights")
    ;;
eval)
    log=evaluation noun=Training short=Train run="$output/evaluation"
    flags=(main_evaluate_imnet.py "${flags[@]}" --input_size 384 --weight_path "$weights")
    ;;
esac
[[ $stage == eval ]] || flags+=(--epochs "$epochs")

started=$SECONDS
"${PYTHON:-python3}" "$here/../${flags[0]}" "${flags[@]:1}" --overridden-by ${more[@]+"${more[@]}"} \
    --out "$run" 2>&1 |
    tee -a "$output/${log}_$device_id.log"
seconds=$((SECONDS - started))

# Figures come from the run's own log, which still has them when a finished run is started again.
logged() { sed -n "s/.*\"step\": \[$1\].*\"$2\": \([-+.e0-9]*\).*/\1/p" "$run/log.json"; }
mode=train step='[0-9][0-9]*'
[[ $stage != eval ]] || mode=val step=""
fps=$(logged "$step" "$mode.ips" | tail -n 1 | awk '{ printf "%.1f", $1 }')
loss=$(logged "$step" "$mode.loss" | tail -n 1)
accuracy=$(logged "" val.top1 | tail -n 1)

kind=acc
[[ $stage$length != trainperformance ]] || kind=perf
name="FixRes_for_PyTorch_bs$((batch * devices))_${devices}p_$kind"
[[ $stage == eval ]] || logged '[0-9]*, [0-9]*' train.loss >"$output/${log}_${name}_loss.txt"
echo "Final Performance images/sec : $fps"
echo "Final $short Accuracy : $accuracy"
echo "E2E $noun Duration sec : $seconds"
cat >"$output/$name.log" <<END
Network = FixRes_for_PyTorch
RankSize = $devices
BatchSize = $((batch * devices))
DeviceType = $(uname -m)
CaseName = $name
ActualFPS = $fps
${noun}Time = $(awk -v n=$((batch * devices)) -v fps="$fps" 'BEGIN { printf "%.2f", n * 1000 / fps }')
${short}Accuracy = $accuracy
ActualLoss = $loss
E2E${noun}Time = $seconds
END
