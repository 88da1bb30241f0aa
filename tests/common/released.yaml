# What each release's docs have shown. documented.py adds to it, and nothing leaves it.
mindspore_slb:
  commands: >
    benchmark doctor eval export predict train
  flags: >
    --act-quant-delay --alpha --batch-size --benchmark-steps --benchmark-warmup-steps --boost-mode
    --budget --checkpoint --checkpoint-file-path --ckpt-path --class-num --classes --compare
    --config-path --conv-init --crop-scale --data --data-path --data-sink --dataset --decay-bn
    --device --device-target --distill --epoch-size --epochs --eval-interval --eval-split
    --filter-weight --flip --freeze-bn --frozen-stages --group-by --image-size --int8 --keep-probe
    --label-column --lr --lr-decay-mode --lr-max --master --model --net-name --nnodes --node-rank
    --nproc --num-of-class --optimizer --out --output-path --pixel-range --pre-trained --pretrained
    --profile --quant-type --rand-crop-scale --rank-timeout --recalibrate-bn --recipe
    --save-checkpoint-epochs --save-minutes --schedule --score-init --score-seen --search
    --search-lr --seed --seeds --skip-bad-files --split --t-end-time --t-schedule --t-start-time
    --teacher --train-image-size --train-labels --val-fraction --val-labels --whole-picture
    --workers
paddle_resnet:
  commands: >
    benchmark doctor eval export predict train
  flags: >
    --alpha --amp --asp --batch-size --benchmark-steps --benchmark-warmup-steps --budget
    --checkpoint --checkpoint-dir --class-balanced --classes --crop-scale --crop-size --cutmix
    --dali-num-threads --dali-random-seed --data --data-layout --dataset --device --eager
    --ema-decay --epochs --eval-interval --eval-split --fit-classifier --flip --freeze-backbone
    --freeze-bn --from-pretrained-params --frozen-stages --fuse-resunit --group-by --image-root
    --image-size --inference-dir --int8 --keep-probe --label-column --label-smoothing
    --last-epoch-of-checkpoint --loader --lr --lr-scheduler --mask-algo --master --mixup --model
    --model-arch-name --nnodes --node-rank --nproc --optimizer --out --output-dir --pixel-range
    --pretrained --profile --prune-model --qat --rand-crop-scale --random-erasing --rank-timeout
    --recalibrate-bn --recipe --save-interval --save-minutes --scale-loss --schedule --score-seen
    --seed --seeds --skip-bad-files --split --train-labels --train-size --trivial-augment
    --use-dynamic-loss-scaling --use-pure-fp16 --val-fraction --val-labels --warmup-epochs
    --weight-bits --whole-picture --workers
pytorch_fixres_npu:
  commands: >
    benchmark doctor eval export finetune predict train
  flags: >
    --adapt --addr --alpha --architecture --baseline --batch --batch-size --benchmark-steps
    --benchmark-warmup-steps --budget --cache --cache-dir --cache-size --checkpoint --class-balanced
    --classes --compile --crop-scale --cutmix --data --dataset --dataset-path --device --ema-decay
    --epochs --eval-interval --eval-split --fit-classifier --flip --flip-vertical --freeze-bn
    --frozen-stages --global-rank --group-by --image-size --imnet-path --input-size --int8
    --keep-probe --label-column --label-smoothing --layer-decay --learning-rate --local-rank --lr
    --master --mixup --model --nnodes --node-rank --nproc --num-tasks --optimizer --out
    --pixel-range --precision --pretrained --profile --random-erasing --rank-timeout
    --recalibrate-bn --recipe --repeats --resize --resnet-weight-path --save-interval --save-minutes
    --schedule --score-seen --seed --seeds --sizes --skip-bad-files --split --start-size
    --train-labels --train-size --transform --trivial-augment --val-fraction --val-labels --version
    --weight-path --whole-picture
tensorflow_epl_resnet:
  commands: >
    benchmark doctor eval export predict train
  flags: >
    --alpha --amp --amp-loss-scale --auto-auto-parallel --batch-size --benchmark-steps
    --benchmark-warmup-steps --budget --checkpoint --class-balanced --class-num --classes --compare
    --crop-fraction --crop-scale --cutmix --data --dataset --depth --device --ema-decay --epochs
    --eval-interval --fit-classifier --flip --freeze-bn --frozen-stages --gc --group-by --image-size
    --int8 --keep-probe --label-column --label-smoothing --learning-rate --lr --lr-schedule --master
    --mixup --model --nnodes --node-rank --nproc --num-of-class --num-workers --optimizer --out
    --pipeline-num-micro-batch --pipeline-num-stages --pipeline-strategy --pixel-range --pretrained
    --profile --rand-crop-scale --random-erasing --rank-timeout --recalibrate-bn --recipe
    --resnet-version --rows --save-interval --save-minutes --schedule --score-seen --seed --seeds
    --skip-bad-files --split --steps --train-labels --train-size --trivial-augment --val-fraction
    --val-labels --whole-picture --zero --zero-level
tensorflow_vnet:
  commands: >
    benchmark clear-cache doctor eval export predict train
  flags: >
    --allow-misfits --amp --augment --base-lr --batch-size --bfloat16 --budget --checkpoint
    --checkpoint-dir --correct-ct --ct-statistics --ct-window --data --data-dir --dataset --device
    --dicom-seg --engine --epoch-steps --epochs --eval-interval --exec-mode --fit --flip-axes --fold
    --group-by --images --input-shape --kernels --labels --largest-component --log-dir --lr
    --mask-geometry --masks --master --mirror --modality --model-dir --nnodes --node-rank
    --normalization --nproc --optimizer --out --precision --predictions --profile --rank-timeout
    --recalibrate-bn --recipe --regions --report-file --save-interval --save-minutes
    --savedmodel-dir --schedule --score-seen --seed --seeds --shuffle-split --skip-bad-files
    --smoothness --spacing --split-seed --strides --surface-tolerance --to --train-epochs
    --train-split --twins --use-amp --use-xla --widths --xla
