#!/bin/bash
# SLURM: sbatch --nodes 4 slurm.sbatch ddp.yaml RECIPE [key=value ...]. A requeued job resumes.
#SBATCH --job-name=tdma-scale
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=TERM@120
set -euo pipefail

# By default torchelastic kills its workers 30 s into the 120 s of warning, checkpoint or not.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-115}

config=$1
shift
main=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)

# The inner shell reads each node's own rank. The arguments pass through it untouched.
exec srun --kill-on-bad-exit=1 bash -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' -- \
    --config_file "$config" \
    --num_machines "$SLURM_JOB_NUM_NODES" \
    --num_processes "$((SLURM_JOB_NUM_NODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$main" \
    --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    -m tdma_scale.train "$@"
