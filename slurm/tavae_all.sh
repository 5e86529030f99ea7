#!/usr/bin/env bash
# Submits the TA-VAE study as a job array, then exits.
#     sbatch slurm/tavae_all.sh [key=value ...]
#SBATCH --job-name=tavae_all
#SBATCH --output=tavae_all-%j.out
#SBATCH --time=30
set -euo pipefail

script=$0
if [[ $script == */slurm_script ]]; then # sbatch runs a copy; get the original path from scontrol
    script=$(scontrol show job "$SLURM_JOB_ID" | sed -n 's/^ *Command=\(.*\.sh\)\( .*\)\?$/\1/p')
fi
PATH="$(dirname "$script")/../.venv/bin:$PATH"
exec tavae submit study=tavae_all "$@"
