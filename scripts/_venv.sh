# shellcheck shell=bash
# Source this file for enter_venv, which creates .venv, installs hwcfg in it with the given extras,
# and activates it.
# Set INSTALL to use a command other than `pip install`.
# Later runs install again only when the C sources or the packaging have changed.
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

enter_venv() {
    local extras=$1 stamp=$root/.venv/installed-extras python=${PYTHON:-python3}
    if ! command -v "${CC:-cc}" >/dev/null || ! "$python" -c 'import ensurepip' 2>/dev/null; then
        "$root/scripts/apt_install.sh" gcc libc6-dev python3-dev python3-venv >&2
    fi
    [ -x "$root/.venv/bin/pip" ] || "$python" -m venv "$root/.venv"
    # shellcheck source=/dev/null
    source "$root/.venv/bin/activate"
    if ! grep -qs "$extras" "$stamp" ||
        [ -n "$(find "$root"/{csrc,setup.py,pyproject.toml} -newer "$stamp")" ]; then
        echo "Installing hwcfg in $root/.venv" >&2
        ${INSTALL:-python -m pip install --disable-pip-version-check} --quiet \
            --editable "$root${extras:+[$extras]}" >&2
        echo "$extras" >"$stamp"
    fi
    python -m compileall -q "$root/python" >&2
}
