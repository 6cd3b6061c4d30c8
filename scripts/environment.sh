# Sourced by the other scripts. `prepare TARGET` installs TARGET into .venv at the versions in constraints.txt.

root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
venv=$root/.venv

find_python() {
    for candidate in ${PYTHON:-python3 python3.14 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "omni-gateway needs Python 3.11 to 3.14. Install one, or set PYTHON to its path." >&2
    return 1
}

has_nvidia_card() {
    command -v nvidia-smi >/dev/null || [ -e /proc/driver/nvidia ] || grep -qsx 0x10de /sys/bus/pci/devices/*/vendor
}

# On Linux, PyPI's torch brings 3 GB of CUDA libraries. Set TORCH_INDEX_URL to a mirror, or to nothing to skip this.
install_cpu_torch() {
    index=${TORCH_INDEX_URL-https://download.pytorch.org/whl/cpu}
    if [ -z "$index" ] || [ "$(uname -s)" != Linux ] || has_nvidia_card; then
        return
    fi
    # Only torch itself, since that index lacks the pinned versions of its dependencies.
    "$venv/bin/python" -m pip install --disable-pip-version-check --retries 1 --timeout 10 \
        -c "$root/constraints.txt" --no-deps --index-url "$index" torch ||
        echo "torch's CPU build could not be had from $index, so pip will take its usual one." >&2
}

prepare() {
    # The stamp is written last, so an install that was interrupted is done again.
    stamp=$venv/installed-$({ echo "$root$1"; cat "$root/pyproject.toml" "$root/constraints.txt"; } | cksum | tr ' ' -)
    [ -f "$stamp" ] && return
    echo "Installing into $venv. The first time takes a few minutes." >&2
    if ! "$venv/bin/python" -m pip --version >/dev/null 2>&1; then
        python=$(find_python)
        "$python" -m venv "$venv"
    fi
    install_cpu_torch
    (cd "$root" && "$venv/bin/python" -m pip install --disable-pip-version-check -c constraints.txt -e "$1")
    touch "$stamp"
}
