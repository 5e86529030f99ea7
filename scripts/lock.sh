#!/usr/bin/env bash
# Pins the latest release of every dependency, for all platforms and supported Python versions.
set -euo pipefail
cd -P "$(dirname "$0")/.."
source scripts/find-uv.sh

unset UV_TORCH_BACKEND
"$UV" pip compile pyproject.toml --quiet --upgrade --all-extras --universal --python-version 3.12 \
    --python "$(<.python-version)" --no-annotate --custom-compile-command "make lock" \
    --output-file requirements.lock
