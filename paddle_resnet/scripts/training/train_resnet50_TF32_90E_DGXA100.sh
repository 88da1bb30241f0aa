#!/usr/bin/env bash
# Further flags win: --image-root DIR, or --nproc 1 for the same training on one GPU.
exec bash "$(dirname "$0")/../../run.sh" train.py --recipe imagenet-tf32 --device cuda --nproc 8 \
    --inference-dir ./inference_tf32 --overridden-by "$@"
