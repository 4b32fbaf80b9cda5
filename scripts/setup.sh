#!/usr/bin/env bash
# Makes .venv in the checkout and installs the project into it, with any extras: scripts/setup.sh dev,demo
set -euo pipefail
cd "$(dirname "$0")/.."

if [ ! -x .venv/bin/pip ]; then
    python="${PYTHON:-python3}"
    if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))'; then
        echo "eagle-heads needs Python 3.11 or newer. Name one with PYTHON=..." >&2
        exit 1
    fi
    "$python" -m venv .venv
fi
echo "Installing into .venv" >&2
.venv/bin/python -m pip install --quiet --constraint constraints.txt --editable ".${1:+[$1]}" >&2
