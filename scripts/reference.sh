#!/usr/bin/env bash
# Installs, then trains the head behind the published figures: under 90 minutes on two cores. Run again, it resumes.
# It needs no data, since the target writes its own prompts. Further options go to `eagle run`.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh bench

# The two limits in minutes keep a slower machine within the time, at the price of a weaker head.
.venv/bin/eagle run target=HuggingFaceTB/SmolLM2-135M-Instruct out=runs/reference \
    max_tokens=280000 answer_tokens=128 capture_minutes=40 epochs=3 recipe.draft_vocab=7168 max_minutes=40 "$@"

echo
echo 'Measure it: .venv/bin/python scripts/bench_reference.py runs/reference --questions mt_bench.jsonl'
