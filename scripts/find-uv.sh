# shellcheck shell=bash
# Sourced in the repository root. Exports UV, the path of uv, which it installs into .uv if necessary.
root=$PWD

# Any subcommand fails if that uv is older than required-version in pyproject.toml.
is_usable_uv() { "$1" cache dir >/dev/null 2>&1; }

# Runs in /, because a pyenv shim fails here when pyenv lacks the version in .python-version.
run_outside_checkout() { (cd / && "$@"); }

# Prints the first interpreter that is recent enough for uv's wheel and has the module $1.
find_python_with() {
    local name python
    for name in python3 python python3.{20..8}; do
        while read -r python; do
            [[ $python != "$root"/.venv/* ]] || continue
            if run_outside_checkout "$python" -c \
                "import sys, $1; sys.exit(sys.version_info < (3, 8))" >/dev/null 2>&1; then
                echo "$python"
                return
            fi
        done < <(type -ap "$name")
    done
    return 1
}

# Sets pip_python to an interpreter that has pip.
find_pip() {
    local python
    pip_python=$(find_python_with pip) && return
    python=$(find_python_with ensurepip) || return
    pip_python=$root/.uv/venv/bin/python
    [[ -x $pip_python ]] || run_outside_checkout "$python" -m venv --clear "$root/.uv/venv"
}

run_pip() { run_outside_checkout "$pip_python" -m pip --disable-pip-version-check "$@"; }

install_uv() {
    local requirement
    requirement=$(grep -s '^uv==' requirements.lock || echo uv)
    echo "Installing $requirement into .uv" >&2
    PIP_REQUIRE_VIRTUALENV=0 PIP_USER=0 PIP_ROOT_USER_ACTION=ignore \
        run_pip install --quiet --upgrade --only-binary :all: --target "$root/.uv" "$requirement"
}

# uv does not read pip's configuration, which is where a user without uv has set a mirror.
export_pip_index() {
    local settings section url
    [[ -z ${UV_DEFAULT_INDEX:-}${UV_INDEX_URL:-} ]] || return 0
    settings=$(run_pip config list)
    for section in global install :env:; do # in increasing precedence
        url=$(sed -n "s/^$section\.index-url='\(.*\)'\$/\1/p" <<<"$settings")
        [[ -z $url ]] || export UV_DEFAULT_INDEX=$url
    done
}

# Ignore the uv in an activated .venv, because install.sh may replace that directory.
uv=$(type -ap uv | grep -vF "$root/.venv/" | head -n 1) || true
if [[ -z $uv ]] || ! is_usable_uv "$uv"; then
    if ! find_pip; then
        echo "Cannot install uv: PATH has no Python 3.8 or later with pip or ensurepip." \
            "Install uv or pip (Debian: python3-pip), then run make again." >&2
        exit 1
    fi
    uv=$root/.uv/bin/uv
    is_usable_uv "$uv" || install_uv
    export_pip_index
fi
export UV=$uv
