#!/bin/bash
# Reshard: each node writes a part of the shards, and the first then merges them.
# `clipmill submit -- reshard ...` fills this script in; it also works as it is:
#
#   sbatch --nodes 16 slurm/reshard.sbatch -i pool/shards -o subset/shards -s subset.npy --shuffle
#
# Finished shards are kept, so near its time limit, or when it is preempted, the job simply requeues itself.
#SBATCH --job-name=clipmill-reshard
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail

export CLIPMILL_PYTHON=${CLIPMILL_PYTHON:-python}

reshard() {
    local srun=(srun --export=ALL --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE")
    local command=("$CLIPMILL_PYTHON" -m clipmill reshard "$@")
    if ((SLURM_JOB_NUM_NODES > 1)); then
        "${srun[@]}" --ntasks="$SLURM_JOB_NUM_NODES" \
            bash -c 'exec "$@" --part "$SLURM_PROCID/$SLURM_NTASKS"' part "${command[@]}" || return
        command+=(--merge)
    fi
    "${srun[@]}" --nodes=1 --ntasks=1 "${command[@]}"
}
export -f reshard

# With exec, the supervisor gets the warning that SLURM sends to this shell.
exec "$CLIPMILL_PYTHON" -m clipmill supervise --max-failures "${CLIPMILL_MAX_FAILURES:-3}" --requeue-when-warned \
    -- bash -c 'reshard "$@"' reshard "$@"
