#!/usr/bin/env bash
# Runs a hyperparameter sweep on all nodes of this job. At the time limit, it saves and is requeued.
#     sbatch [--nodes=2] [--gres=none] slurm/tune.sh [space=NAME] [key=value ...]
#SBATCH --job-name=tune
#SBATCH --output=tune-%j.out
#SBATCH --open-mode=append
#SBATCH --time=720
#SBATCH --ntasks-per-node=1
#SBATCH --cpus-per-task=4
#SBATCH --gres=gpu:1
#SBATCH --mem=16G
#SBATCH --requeue
#SBATCH --signal=USR2@90
set -euo pipefail

script=$0
if [[ $script == */slurm_script ]]; then # sbatch runs a copy; get the original path from scontrol
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\.sh\)\( .*\)\?$/\1/p')
fi
PATH="$(dirname "$script")/../.venv/bin:$PATH"
exec tavae tune space=tavae "$@"
