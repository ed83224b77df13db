#!/bin/bash
# Trains under Slurm, and requeues itself at each time limit until the model is written.
#
#   sbatch [--nodes=4 --time=12:00:00 ...] scripts/train.slurm CONFIG [section.key=value ...]
#
# Submit it from a shell where `mpigbdt` is on PATH, or load your modules below.
#SBATCH --job-name=mpigbdt
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --cpus-per-task=1
#SBATCH --time=04:00:00
# Five minutes before the limit, SIGUSR1 makes the ranks save a checkpoint and exit with status 75.
#SBATCH --signal=USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append

mpi_type=${SLURM_MPI_TYPE:-pmi2}  # pmi2 for MPICH and Intel MPI, pmix for Open MPI
max_requeues=${MOST_REQUEUES:-20}
thread_count=${SLURM_CPUS_PER_TASK:-1}

# Without --wait, a killed rank would block the other ranks until the allocation expires.
srun --mpi="$mpi_type" --cpus-per-task="$thread_count" --wait=15 mpigbdt train "$@" run.threads="$thread_count"
exit_status=$?

if [ "$exit_status" -eq 75 ] && [ "${SLURM_RESTART_COUNT:-0}" -lt "$max_requeues" ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$exit_status"
