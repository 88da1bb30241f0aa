#!/usr/bin/env bash
# Further flags win: --image-root DIR, or --nproc 1 for the same training on one GPU.
exec bash "$(dirname "$0")/../../run.sh" train.py --recipe imagenet-amp --device cuda --nproc 8 \
    --inference-dir ./inference_amp --overridden-by "$@"
