# Sourced by the other scripts. `prepare TARGET` installs TARGET into .venv at the versions in constraints.txt.

root=$(CDPATH= cd -- "$(dirname -- "$0")/.." && pwd)
venv=$root/.venv

find_python() {
    for candidate in ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
        if "$candidate" -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' 2>/dev/null; then
            echo "$candidate"
            return
        fi
    done
    echo "omni-gateway needs Python 3.11, 3.12 or 3.13. Install one, or set PYTHON to its path." >&2
    return 1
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
    (cd "$root" && "$venv/bin/python" -m pip install --disable-pip-version-check -c constraints.txt -e "$1")
    # Only for the Smart Turn model that it holds. Its code is never imported, and its dependencies conflict with ours.
    "$venv/bin/python" -m pip install --disable-pip-version-check -c "$root/constraints.txt" --no-deps pipecat-ai
    touch "$stamp"
}
