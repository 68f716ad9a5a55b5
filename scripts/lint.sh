#!/usr/bin/env bash
# Runs the format checks, the linters and the type checker on the named files, or on all files.
set -euo pipefail
cd "$(dirname "$0")/.."

files=("$@")
[ $# -gt 0 ] || mapfile -t files < <(git ls-files --cached --others --exclude-standard)
only() { printf '%s\n' "${files[@]}" | { grep -E "$1" || true; }; }

only '\.pyi?$' | xargs -r ruff format --check --quiet
only '\.pyi?$' | xargs -r ruff check --quiet
only '\.pyi?$' | { grep -v '^tests/' || true; } | xargs -r mypy
only '\.[ch]$' | xargs -r clang-format --dry-run --Werror

read -ra includes < <(python - <<'PYTHON'
import pathlib, sysconfig, numpy
paths = sysconfig.get_paths()
nvidia = pathlib.Path(paths["purelib"]).glob("nvidia/cu13/include")
print(*(f"-isystem{folder}" for folder in (paths["include"], numpy.get_include(), *nvidia)))
PYTHON
)
tidy() {
    xargs -r -P "$(nproc)" -I{} clang-tidy --quiet {} -- -std=c11 -Wall -Wextra -Icsrc -Itests "$@" \
        2> >(grep -v ' generated\.$' >&2)
}
only '\.c$' | { grep -Ev '/os/(macos|windows)/|tests/sim/' || true; } |
    tidy -DPy_LIMITED_API=0x030A0000 "${includes[@]}"
only 'tests/sim/.*\.c$' | tidy -D_GNU_SOURCE "${includes[@]}"

# The ziglang package carries the system headers of both platforms.
headers=$(python -c 'import ziglang; print(ziglang.__path__[0])')/lib/libc/include
only '/os/macos/.*\.c$' | tidy --target=arm64-apple-macos11 -isystem "$(echo "$headers"/any-[dm]a*-any)"
only '/os/windows/.*\.c$' | tidy --target=x86_64-w64-mingw32 -isystem "$headers/any-windows-any"
