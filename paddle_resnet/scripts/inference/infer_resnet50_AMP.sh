#!/usr/bin/env bash
exec bash "$(dirname "$0")/../../run.sh" inference.py --device 0 --inference-dir ./inference_amp \
    --precision FP16 --data-layout NHWC --batch-size 256 --use-synthetic true \
    --benchmark-steps 1024 --benchmark-warmup-steps 16 --overridden-by "$@"
