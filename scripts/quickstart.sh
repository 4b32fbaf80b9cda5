#!/usr/bin/env bash
# Installs, then trains and measures a small head in under 15 minutes on two cores. Run again, it resumes.
# Further options go to `eagle run`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh

# The two limits in minutes keep a slower machine within the time, at the price of a weaker head.
.venv/bin/eagle run target=HuggingFaceTB/SmolLM2-135M-Instruct out=runs/quickstart \
    max_tokens=50000 answer_tokens=128 capture_minutes=6 max_minutes=4.5 validate_every=50 limit=6 breakdown=false "$@"

echo
echo 'Try it: .venv/bin/eagle generate head=runs/quickstart/head "Why is the sky blue?"'
