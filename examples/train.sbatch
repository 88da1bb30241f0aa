#!/usr/bin/env bash
# A training that goes on after pre-emption, a failed node or the time limit. In an app's folder:
#   sbatch --gpus-per-node 4 ../examples/train.sbatch --recipe NAME --data DIR --out SHARED
# The words after this file's name go to the train command.
#SBATCH --nodes 2
#SBATCH --ntasks-per-node 1
#SBATCH --exclusive
#SBATCH --time 4:00:00
#SBATCH --requeue
#SBATCH --open-mode append
#SBATCH --signal B:USR1@300
set -euo pipefail

# Slurm requeues a pre-empted job by itself, but not one that runs out of time.
save_and_requeue() {
    scancel --signal USR1 "$SLURM_JOB_ID" || true
    timeout 200 tail --pid "$step" --follow /dev/null || true
    scontrol requeue "$SLURM_JOB_ID"
    exit 1
}

# Installs and downloads on this node alone, if that is still to do.
bash run.sh fetch "$@"

# The same command resumes the run. It is in the background so that a trap can interrupt.
srun --cpus-per-task "${SLURM_CPUS_PER_TASK:-$SLURM_CPUS_ON_NODE}" --kill-on-bad-exit \
    bash run.sh train "$@" &
step=$!
trap save_and_requeue USR1
trap 'wait; exit 1' TERM
wait $step
