#!/usr/bin/env bash
# Builds packattn, runs its GPU tests and compute-sanitizer, and benchmarks it, offline and within 10 minutes.
# docs/benchmarks.md lists the steps and the files that they leave in DIR.
set -uo pipefail

[[ $# -ge 1 && $1 != -* ]] || { echo "usage: bench/gpu_check.sh DIR [OPTION OF bench/run.py...]" >&2; exit 2; }
mkdir -p -- "$1" && out=$(cd -- "$1" && pwd) || exit 2
shift
bench_options=("$@")
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2

python=${PYTHON:-python3}
steps=${STEPS:-build tests sanitizer bench variants prefixes linear trainers}
seconds=${TIME_LIMIT:-560}
# The steps still to run divide the time that is left in these proportions. The build seldom needs its part.
declare -A shares=([build]=80 [tests]=33 [sanitizer]=10 [bench]=22 [variants]=20 [prefixes]=8 [linear]=22 [trainers]=38)
total=0
for step in $steps; do
  [[ -v shares[$step] ]] || { echo "STEPS: $step is not one of ${!shares[*]}" >&2; exit 2; }
  ((total += shares[$step]))
done

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export PYTHONPATH=$work/site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1

# An interrupt first, so that pytest and the benchmark report what they have.
limited() { timeout --signal=INT --kill-after=15 "$limit" "$@"; }

step_build() {
  limited "$python" -m pip install --no-build-isolation --no-deps --no-index --no-compile --target "$work/site" . &&
    "$python" -m packattn
}
step_tests() {
  # Most of the time goes on Triton's compilations, which run side by side.
  limited "$python" -m pytest tests -k cuda -n logical --maxprocesses 16 --dist loadgroup -q -ra --tb=short \
    --durations=5 -p no:cacheprovider
}
step_sanitizer() {
  # Without the caching allocator each tensor has its own bounds.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin \
    limited compute-sanitizer --error-exitcode 1 --print-limit 10 "$python" bench/small_cases.py
}
step_bench() { limited "$python" bench/run.py --device cuda --out "$out/gpu" "${bench_options[@]}"; }
step_variants() {
  # Without FlexAttention, which would compile again for each shape.
  limited "$python" bench/run.py --device cuda --out "$out/gpu-variants" --variants shapes window \
    --peers flash-2 flash-3 flash-4 cudnn --rounds 3 "${bench_options[@]}"
}
step_prefixes() {
  limited "$python" bench/run.py --device cuda --out "$out/gpu-prefixes" --variants prefixes --peers flex \
    "${bench_options[@]}"
}
step_linear() {
  limited "$python" bench/run.py --device cuda --out "$out/gpu-linear" --linear --rounds 3 "${bench_options[@]}"
}
step_trainers() {
  # Without FlexAttention, which would compile for longer than the step has.
  limited "$python" bench/run.py --model --device cuda --out "$out/gpu-trainers" --backends sdpa packattn --rounds 5
}

# Results get committed, so they keep only the last part of any absolute path.
scrub() { sed -E 's#(^|[^[:alnum:]_/]|-[IL])(/+|(\.\./)+)([[:alnum:]_.+@-]+/+)+#\1#g' "$@"; }

failed=0
for step in $steps; do
  start=$SECONDS limit=$(((seconds - SECONDS) * shares[$step] / total))
  ((total -= shares[$step]))
  ((limit > 0)) || limit=1
  echo "== $step (at most $limit s)"
  "step_$step" 2>&1 | tee "$work/$step.log"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="ran out of time" failed=1 ;;
    *) outcome=FAILED failed=1 ;;
  esac
  echo "$step: $outcome ($((SECONDS - start)) s)" >>"$work/summary"
  # A benchmark that passed has its own files.
  [[ $outcome == passed && $step =~ bench|variants|prefixes|linear|trainers ]] ||
    { echo "== $step"; tr '\r' '\n' <"$work/$step.log" | tail -n 2000; } >>"$work/logs"
  { cat "$work/summary"; echo; cat "$work/logs" 2>/dev/null; } | scrub >"$out/gpu-check.txt"
  for file in "$out"/gpu{,-variants,-prefixes,-linear,-trainers}.{json,md}; do [[ ! -e $file ]] || scrub -i "$file"; done
done
echo "== summary"
cat "$work/summary"
exit $failed
