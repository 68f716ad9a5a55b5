#!/usr/bin/env bash
# Runs sharded plans for real with the oldest transformers and accelerate that they support.
# Needs an active environment with torch, peft and bitsandbytes, which is left as it is.
set -euo pipefail
cd "$(dirname "$0")/.."

read -ra oldest < <(python - <<'PYTHON'
from hwcfg._plan.versions import OLDEST, named
print(*(named(*release).replace(" ", "==") for release in OLDEST.items()))
PYTHON
)
folder=$PWD/build/oldest
rm -rf "$folder"
python -m pip install --quiet --target "$folder" "${oldest[0]}"
python -m pip install --quiet --target "$folder" --no-deps "${oldest[1]}" # which would bring a torch
export PYTHONPATH=$folder
python scripts/trainer_check.py
python scripts/check_sharding.py --older
