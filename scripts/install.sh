#!/usr/bin/env bash
# Creates or updates .venv with the versions in requirements.lock. Does nothing if it is up to date.
#     [PYTHON=VERSION_OR_PATH] [TORCH_BACKEND=NAME] scripts/install.sh
# The options are stored in .venv and apply to later calls.
set -euo pipefail
cd -P "$(dirname "$0")/.."

read_state() { cat ".venv/.$1" 2>/dev/null || true; }

python_option=${PYTHON:-$(read_state python-option)}
python=${python_option:-$(<.python-version)}
torch_backend=${TORCH_BACKEND:-$(read_state torch-backend)}
torch_backend=${torch_backend:-default}

# A change to any of these needs a new environment. The files of two torch builds overlap.
environment_key="$PWD $python $torch_backend"
packages_key=$(cat pyproject.toml requirements.lock | cksum)
is_reusable=false
if [[ $(read_state environment-key) == "$environment_key" && -x .venv/bin/python ]]; then
    [[ $(read_state packages-key) != "$packages_key" ]] || exit 0
    is_reusable=true
fi

source scripts/find-uv.sh
unset UV_TORCH_BACKEND
[[ $torch_backend == default ]] || export UV_TORCH_BACKEND=$torch_backend
if ! $is_reusable; then
    # Resolving an empty input rejects a misspelled backend before .venv is deleted.
    "$UV" pip compile --quiet --python "$python" - </dev/null >/dev/null
    [[ ! -e .venv ]] || echo "Replacing .venv, which was created with other settings" >&2
    "$UV" venv --clear --python "$python" .venv
    echo "$torch_backend" >.venv/.torch-backend
    echo "$environment_key" >.venv/.environment-key
fi

constraints=requirements.lock
if [[ $torch_backend != default ]]; then
    # Each backend has its own latest torch release, which pins its own CUDA libraries.
    constraints=.venv/constraints.txt
    grep -vE '^(torch==|triton==|nvidia-|cuda-)' requirements.lock >$constraints
fi
export UV_CONSTRAINT=$constraints UV_BUILD_CONSTRAINT=$constraints
"$UV" pip install --quiet --python .venv --no-deps --editable .
UV_COMPILE_BYTECODE=${UV_COMPILE_BYTECODE:-1} .venv/bin/python -m tavae_dist.install --extra dev
echo "$python_option" >.venv/.python-option
echo "$packages_key" >.venv/.packages-key
