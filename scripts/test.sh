#!/usr/bin/env bash
# Sets hwcfg up in .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
# shellcheck source=scripts/_venv.sh
source "$(dirname "$0")/_venv.sh"
enter_venv test
cd "$root"
# shellcheck source=scripts/_scratch.sh
source scripts/_scratch.sh
python -m pytest -q --numprocesses=auto --maxprocesses=8 --dist=loadfile "$@"
