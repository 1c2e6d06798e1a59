#!/usr/bin/env bash
# Takes the timings that decide design questions within eight minutes, from the unpacked archive:
# timings.sh [DEVICE [FOLDER]]
#
# FOLDER gets report.tar.gz and summary.txt. Exits 1 if bittile failed or was wrong; running out of time is no failure.
# docs/on-a-gpu.md has the steps and the options.
set -uo pipefail
source "$(dirname "$0")/supervise.sh"

seconds=465
folder=bittile-timings
all_steps="choices peers model fit"
must_finish=false
# What the fit takes, and what the peers' benchmark takes beyond its own limit to start and to draw its chart.
fit_seconds=10
peers_margin_seconds=25

# time_group NAME SECONDS TEXT
time_group() {
    checks "$1" "$2" $((3 * patience)) "${bittile[@]}" timings --output "$work/timings.jsonl" --only "${only:-$3}"
}

run_choices() { time_group choices "$(share 33)" "choice, "; }

run_peers() {
    if ! has_torch matplotlib; then
        note skipped "peers: $python lacks matplotlib or a torch that sees the GPU, or time ran out"
        return
    fi
    local wheels=("$here"/wheels/*.whl) limit
    if [ -f "${wheels[0]}" ]; then
        step wheels $((2 * patience)) \
            "$python" -m pip install --no-index --no-deps --no-compile --upgrade --target "$here/wheels/installed" "${wheels[@]}"
    fi
    limit=$(($(left) - $(share 12)))
    step peers "$limit" env PYTHONPATH="$here/wheels/installed${PYTHONPATH:+:$PYTHONPATH}" "$python" "$here/peers/run.py" \
        --device "$device" --output "$work/peers" --seconds $((limit - peers_margin_seconds)) --tune 5
}

run_model() { time_group model $(($(left) - fit_seconds)) "cost model, "; }

run_fit() { step fit "$fit_seconds" "$here/bittile" fit "$work/timings.jsonl"; }

start "$@"
run_steps
