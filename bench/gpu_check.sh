#!/usr/bin/env bash
# Builds, tests and times packattn on a GPU, offline, in steps that each end within 8 minutes and can be run alone.
# docs/benchmarks.md lists the steps and the files that they leave in DIR.
set -uo pipefail

# The most important come first.
all_steps="tests bench heads mma-tests mma-sync prefixes model other-tests cpu linear host variants candidates"
all_steps+=" sanitizer slow-tests trainers"
step_seconds=450 grace_seconds=15 least_seconds=60

usage() {
  [[ -z ${1:-} ]] || echo "$1"
  echo "usage: [STEPS='STEP...'] [TIME_LIMIT=SECONDS] bench/gpu_check.sh DIR [OPTION OF bench/run.py...]"
  echo "steps: build $all_steps"
  exit 2
} >&2

python=${PYTHON:-python3} steps=${STEPS:-$all_steps}
[[ $# -ge 1 && $1 != -* ]] || usage
[[ ${TIME_LIMIT:-1} =~ ^[1-9][0-9]*$ ]] || usage "TIME_LIMIT must be a whole number of seconds"
for step in $steps; do [[ " build $all_steps " == *" $step "* ]] || usage "STEPS: there is no step $step"; done
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit 2
shift
bench_options=("$@")
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")' || exit 2

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
# A build is kept for later calls, under the checksum of what went into it.
sources=(CMakeLists.txt README.md cmake csrc pyproject.toml python setup.py triton_kernels)
checksum=$({
  "$python" -VV
  echo "${GPUSIM:-}"
  find "${sources[@]}" -type f ! -name '*.pyc' ! -name '*.so' ! -name README.md ! -path '*.egg-info/*' -print0 |
    sort -z | xargs -0 sha256sum
} | sha256sum | cut -c1-12)
site=${BUILD_DIR:-$PWD/build/gpu-check}/$checksum
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# An interrupt first, so that pytest and the benchmark report what they have.
limited() { timeout --signal=INT --kill-after=$grace_seconds $((deadline > SECONDS ? deadline - SECONDS : 1)) "$@"; }
# Most of the time goes on Triton's compilations, which run side by side. A test that hangs ends only its own process.
run_tests() {
  limited "$python" -m pytest -k cuda -n logical --maxprocesses 16 --dist loadgroup -q -ra --tb=short --durations=5 \
    -p no:cacheprovider -p no:benchmark --continue-on-collection-errors \
    -o faulthandler_timeout=180 -o faulthandler_exit_on_timeout=true "$@"
}
run_bench() { limited "$python" bench/run.py --device cuda --timeout 90 --out "$stem" "$@" "${bench_options[@]}"; }
# The peers that need no compilation by Inductor, which would take minutes for each shape.
quick_peers=(flash-2 flash-3 flash-4 varlen-attn cudnn sdpa-loop sdpa-padded)

step_build() {
  if [[ ! -e $site ]]; then
    mkdir -p "$work/source" "${site%/*}" && cp -r "${sources[@]}" "$work/source" &&
      limited "$python" -m pip install --no-build-isolation --no-deps --no-index --no-compile \
        --target "$work/site" "$work/source" && mv "$work/site" "$site" || return
  fi
  limited "$python" -m packattn
}
step_tests() { run_tests tests --ignore tests/hf --ignore tests/linear; }
step_bench() { run_bench --variants standard realistic --timeout 180; }
step_heads() {
  run_bench --variants size-256 size-512 size-96 value-size dropout size-80 size-72 --peers "${quick_peers[@]}" --rounds 3
}
step_mma-tests() {
  PYTHONPATH=$PYTHONPATH:bench run_tests -p mma_sync tests/test_{accuracy,isolation,rows,trees,hardware}.py
}
step_mma-sync() { run_bench --mma-sync --variants standard small-heads size-256; }
step_prefixes() { run_bench --variants prefixes --peers flex flex-128 flex-64 sdpa-loop --timeout 180; }
step_model() { limited "$python" bench/run.py --model --device cuda --workload short --modes eager --out "$stem"; }
step_other-tests() { run_tests tests/linear tests/hf; }
step_cpu() { run_bench --device cpu --peers sdpa-loop sdpa-padded sdpa-mask; }
step_linear() { run_bench --linear --rounds 3 --timeout 180; }
step_host() { limited "$python" bench/host.py --out "$stem.md"; }
step_variants() {
  run_bench --variants small-pack small-heads equal-heads non-causal window large-pack --peers "${quick_peers[@]}" --rounds 3
}
step_candidates() { limited "$python" bench/tune.py candidates --out "$stem.md"; }
step_sanitizer() {
  local held status=0
  for held in "" --mma-sync; do
    # Without the caching allocator each tensor has its own bounds.
    PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin \
      limited compute-sanitizer --error-exitcode 1 --print-limit 10 "$python" bench/small_cases.py $held || status=$?
  done
  return $status
}
step_slow-tests() { run_tests tests -m slow; }
step_trainers() { limited "$python" bench/run.py --model --device cuda --backends sdpa packattn --rounds 5 --out "$stem"; }

# Results get committed, so they keep only the last part of any absolute path.
scrub() { sed -E 's#(^|[^[:alnum:]_/]|-[IL])(/+|(\.\./)+)([[:alnum:]_.+@-]+/+)+#\1#g' "$@"; }

# Runs a step, and keeps its log unless it passed and wrote a table.
run_step() {
  local step=$1 start=$SECONDS stem=$out/gpu-$1 log=$out/gpu-$1.txt deadline=$((SECONDS + step_seconds)) outcome file
  [[ $step != bench ]] || stem=$out/gpu
  [[ -z ${TIME_LIMIT:-} ]] || ((deadline <= TIME_LIMIT - grace_seconds)) || deadline=$((TIME_LIMIT - grace_seconds))
  echo "== $step (at most $((deadline - start)) s)"
  "step_$step" 2>&1 | tee "$work/log"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="ran out of time" ;;
    *) outcome=FAILED ;;
  esac
  summary+=("$step: $outcome ($((SECONDS - start)) s)")
  rm -f "$log"
  [[ $outcome == passed && -e $stem.md ]] ||
    { echo "${summary[-1]}"; "$python" bench/provenance.py; tr '\r' '\n' <"$work/log" | tail -n 2000; } | scrub >"$log"
  for file in "$stem".{json,md}; do [[ ! -e $file ]] || scrub -i "$file"; done
  [[ $outcome == passed ]]
}

summary=() left=() failed=0
if [[ ! -e $site ]]; then
  steps=${steps/build/}
  run_step build || failed=1
fi
for step in $steps; do
  if [[ ! -e $site ]] || { [[ -n ${TIME_LIMIT:-} ]] && ((TIME_LIMIT - SECONDS < least_seconds)); }; then
    left+=("$step") failed=1
  else
    run_step "$step" || failed=1
  fi
done
printf '%s\n' "== summary" "${summary[@]}"
((${#left[@]} == 0)) || echo "Not run: STEPS='${left[*]}'"
exit $failed
