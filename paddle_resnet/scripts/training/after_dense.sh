#!/usr/bin/env bash
# after_dense.sh asp|qat [CHECKPOINT [PREFIX]] [flags]: goes on from the dense run, in files of its own.
kind=$1 start=./checkpoint/ResNet50/89 prefix=resnet_50_paddle
shift
if [[ ${1:--} != -* ]]; then start=$1 && shift; fi
if [[ ${1:--} != -* ]]; then prefix=$1 && shift; fi
exec bash "$(dirname "$0")/../../run.sh" train.py --recipe "imagenet-amp-$kind" --device cuda --nproc 8 \
    --from-pretrained-params "$start" --model-prefix "$prefix" --checkpoint-dir "./checkpoint_$kind" \
    --inference-dir "./inference_$kind" --report-file "./train_$kind.json" --overridden-by "$@"
