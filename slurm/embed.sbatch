#!/bin/bash
# Embed a data set, or with CLIPMILL_COMMAND=caption describe it. `clipmill submit -- embed ...` fills this script in;
# it also works as it is:
#
#   sbatch --nodes 4 --gpus-per-node 8 slurm/embed.sbatch runs/my-run --data s3://pool/shards -o s3://pool/embeddings
#
# Finished files are kept, so near its time limit, or when it is preempted, the job simply requeues itself.
#SBATCH --job-name=clipmill-embed
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@60
set -euo pipefail

# Load your site's modules and set NCCL's variables here.

python=${CLIPMILL_PYTHON:-python}
command=${CLIPMILL_COMMAND:-embed}
nodes=$SLURM_JOB_NUM_NODES
allocation=$("$python" -m clipmill.cluster.allocation)
read -r ranks_per_node head_address <<<"$allocation"
if [[ ${SLURM_GPUS:-}${SLURM_GPUS_PER_TASK:-} ]]; then  # srun would not give each node the GPUs of its ranks
    unset SLURM_GPUS SLURM_GPUS_PER_TASK SLURM_TRES_PER_TASK
    export SLURM_GPUS_PER_NODE=$ranks_per_node
fi
ulimit -n "$(ulimit -Hn)" || true  # a rank keeps a connection to every other

# When a task ends, the others get a minute to say which one it was.
srun=(srun --export=ALL --kill-on-bad-exit=0 --wait=60 --nodes="$nodes")
if [[ ${CLIPMILL_LAUNCHER:-torchrun} == srun ]]; then
    export MASTER_ADDR=${MASTER_ADDR:-$head_address}
    launch=("${srun[@]}" --ntasks=$((nodes * ranks_per_node)) --ntasks-per-node="$ranks_per_node"
        --cpus-per-task=$((SLURM_CPUS_ON_NODE / ranks_per_node)) "$python" -m clipmill "$command" "$@")
else
    export PYTHON_EXEC=$python
    launch=("${srun[@]}" --ntasks="$nodes" --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE"
        "$python" -m clipmill.cluster.torchrun --nnodes="$nodes" --nproc-per-node="$ranks_per_node"
        --master-addr="$head_address" --master-port=$((20000 + SLURM_JOB_ID % 10000))
        -m -- clipmill "$command" "${@//\$/\$\$}")  # torchrun reads $$ as $, and fills in $local_rank
fi

exec "$python" -m clipmill supervise --max-failures "${CLIPMILL_MAX_FAILURES:-3}" --requeue-when-warned \
    -- "${launch[@]}"
