#!/usr/bin/env bash
# Builds, tests and times packattn on a GPU, offline, in steps that can be run alone. A call ends within 10 minutes.
# docs/benchmarks.md lists the steps and the files that they leave in DIR/gpu-check.tar.gz.
set -uo pipefail

# The most important come first.
all_steps="sanitizer tests other-tests bench auto linear host key-heads key-heads-64 prefixes trees largest"
all_steps+=" heads mma-tests mma-sync realistic model cpu variants slow-tests trainers"
step_seconds=450 grace_seconds=15 least_seconds=45

usage() {
  [[ -z ${1:-} ]] || echo "$1"
  echo "usage: [STEPS='STEP...'] [TIME_LIMIT=SECONDS] bench/gpu_check.sh DIR [OPTION OF bench/run.py...]"
  echo "steps: build $all_steps"
  exit 2
} >&2

python=${PYTHON:-python3} steps=${STEPS:-$all_steps} time_limit=${TIME_LIMIT:-570}
[[ $# -ge 1 && $1 != -* ]] || usage
[[ $time_limit =~ ^[1-9][0-9]*$ ]] || usage "TIME_LIMIT must be a whole number of seconds"
for step in $steps; do [[ " build $all_steps " == *" $step "* ]] || usage "STEPS: there is no step $step"; done
mkdir -p -- "$1" && archive=$(cd -- "$1" && pwd)/gpu-check.tar.gz || exit 2
shift
bench_options=("$@")
cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit 2
"$python" -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "torch finds no GPU")' || exit 2
peers=$("$python" bench/missing_peers.py) || exit 2
echo "$peers"

work=$(mktemp -d)
trap 'kill ${sampler:-} 2>/dev/null; rm -rf "$work"' EXIT
# A call adds to what earlier ones left.
out=$work/results
mkdir "$out" && { [[ ! -e $archive ]] || tar -xzf "$archive" -C "$out"; } || exit 2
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
limited() {
  local seconds=$((deadline - SECONDS))
  ((seconds > 0)) || return 124
  timeout --signal=INT --kill-after=$grace_seconds $seconds "$@"
}
run_pytest() {
  limited "$python" -m pytest -q -ra --tb=short --durations=5 -p no:cacheprovider -p no:benchmark \
    --continue-on-collection-errors -o faulthandler_timeout=180 -o faulthandler_exit_on_timeout=true "$@"
}
# This test takes most of the GPU's memory, so it is skipped beside others, or makes them fail.
largest=past_two_to_the_31_elements
# Most of the time goes on Triton's compilations, which run side by side. A test that hangs ends only its own process.
run_tests() { run_pytest -k "cuda and not $largest" -n logical --maxprocesses 16 --dist loadgroup "$@"; }
# Without the caching allocator each tensor has its own bounds.
run_sanitizer() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin \
    limited compute-sanitizer --error-exitcode 1 --print-limit 10 "$python" bench/small_cases.py "$@"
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
step_sanitizer() {
  local status=0
  run_sanitizer --mma-sync >"$work/held" 2>&1 &
  run_sanitizer || status=$?
  wait $! || status=$?
  echo "Held to mma.sync:" && cat "$work/held"
  return $status
}
step_tests() { run_tests tests --ignore tests/hf --ignore tests/linear; }
step_other-tests() { run_tests tests/linear tests/hf; }
step_bench() { run_bench --timeout 180; }
step_auto() { limited "$python" bench/auto_step.py --device cuda --out "$stem"; }
step_linear() { run_bench --linear --rounds 3 --timeout 180; }
step_host() { limited "$python" bench/host.py --out "$stem.md"; }
two_key_heads=(--key-heads 2 --tokens 4096 --workloads web single --peers "${quick_peers[@]}" --rounds 3)
step_key-heads() { run_bench "${two_key_heads[@]}" --heads 16; }
step_key-heads-64() { run_bench "${two_key_heads[@]}" --heads 14 --head-size 64; }
step_prefixes() { run_bench --variants prefixes --peers flex flex-128 flex-64 sdpa-loop --timeout 180; }
step_trees() { run_bench --prefixes --workloads short single --peers flex --rounds 3 --timeout 180; }
step_largest() {
  local status=0
  run_pytest tests/gpu/test_hardware.py -k $largest || status=$?
  PYTHONPATH=$PYTHONPATH:bench run_pytest -p cases.mma_sync tests/gpu/test_hardware.py -k $largest || status=$?
  return $status
}
step_heads() {
  run_bench --variants size-256 size-512 size-96 value-size dropout size-80 size-72 --peers "${quick_peers[@]}" --rounds 3
}
step_mma-tests() {
  PYTHONPATH=$PYTHONPATH:bench run_tests -p cases.mma_sync tests/attention/test_{accuracy,isolation,rows,trees}.py tests/gpu/test_{hardware,graphs,streams}.py
}
step_mma-sync() { run_bench --mma-sync --variants standard small-heads size-256; }
step_realistic() { run_bench --variants realistic --timeout 180; }
step_model() { limited "$python" bench/run.py --model --device cuda --workload short --modes eager --out "$stem"; }
step_cpu() { run_bench --device cpu --peers sdpa-loop sdpa-padded sdpa-mask; }
step_variants() {
  run_bench --variants small-pack small-heads equal-heads non-causal window large-pack --peers "${quick_peers[@]}" --rounds 3
}
step_slow-tests() { run_tests tests -m slow; }
step_trainers() { limited "$python" bench/run.py --model --device cuda --backends sdpa packattn --rounds 5 --out "$stem"; }

# Results get committed, so they keep only the last part of any absolute path.
scrub() { sed -E 's#(^|[^[:alnum:]_/]|-[IL])(/+|(\.\./)+)([[:alnum:]_.+@-]+/+)+#\1#g' "$@"; }

# nvidia-smi numbers the cards by their bus, and sees them all.
export CUDA_DEVICE_ORDER=${CUDA_DEVICE_ORDER:-PCI_BUS_ID}
visible=${CUDA_VISIBLE_DEVICES:-0}
query=(nvidia-smi --id="${visible%%,*}")
# A card slows its clock at its power limit, so the rate that counts is the one while it works.
stdbuf -oL "${query[@]}" --query-gpu=clocks.sm,utilization.gpu --format=csv,noheader,nounits --loop-ms=250 \
  >>"$work/samples" 2>/dev/null &
sampler=$!
clock_rate() {
  awk -F ', ' '$1 ~ /^[0-9]+$/ && $2 + 0 >= 50 { print $1 }' "$work/samples" | sort -n | awk '
    { rates[NR] = $1 }
    END { if (NR) printf ", at %d MHz while busy (%d to %d)", rates[int((NR + 1) / 2)], rates[1], rates[NR] }'
}

# Adds lines to the summary, and writes the archive. So a call that is killed leaves what it had.
record() {
  printf '%s\n' "$@" | tee -a "$work/summary" | scrub >>"$out/gpu-check.txt"
  (cd "$out" && tar -czf "$archive.part" -- *) && mv "$archive.part" "$archive" || exit 2
}

# Runs a step. Each file that it leaves says how it ended and which peers were missing.
run_step() {
  local step=$1 start=$SECONDS name=gpu-$1 deadline=$((SECONDS + step_seconds)) outcome file
  [[ $step != bench ]] || name=gpu
  local new=$work/$step log=gpu-$step.txt
  local stem=$new/$name
  mkdir -p "$new"
  ((deadline <= time_limit - grace_seconds)) || deadline=$((time_limit - grace_seconds))
  echo "== $step (at most $((deadline > start ? deadline - start : 0)) s)"
  : >"$work/samples"
  "step_$step" 2>&1 | tee "$work/log"
  case $? in
    0) outcome=passed ;;
    124 | 137) outcome="CUT SHORT" cut+=("$step") ;;
    *) outcome=FAILED ;;
  esac
  [[ -z $interrupted || $outcome != FAILED ]] || outcome="CUT SHORT" cut+=("$step")
  local ending="$step: $outcome ($((SECONDS - start)) s$(clock_rate))"
  [[ $outcome == passed && -e $stem.md ]] ||
    { printf '%s\n' "$ending" "$peers" "$source"; tr '\r' '\n' <"$work/log" | tail -n 2000; } >"$new/$log"
  # Only a step that passes discards what an earlier call measured.
  for file in "$name".{json,md,png}; do
    [[ $outcome == passed || ! -e $out/$file || -e $out/earlier-$file ]] || mv "$out/$file" "$out/earlier-$file"
    [[ $outcome != passed ]] || rm -f "$out/$file" "$out/earlier-$file"
  done
  rm -f "$out/$log"
  for file in "$new"/*; do
    [[ $file != *.md ]] || printf '\n%s\n' "$peers" "Step $ending." >>"$file"
    [[ $file == *.png ]] || scrub -i "$file"
    mv "$file" "$out"
  done
  record "$ending"
  [[ $outcome == passed ]]
}

cut=() left=() failed=0 source="" interrupted=""
trap 'interrupted=1' INT
card=$("${query[@]}" --query-gpu=name,driver_version,clocks.max.sm,clocks.max.memory,power.limit --format=csv 2>/dev/null)
record "$peers" "${card:-nvidia-smi gave nothing, so no clock rate is recorded}"
if [[ ! -e $site ]]; then
  steps=${steps/build/}
  run_step build || failed=1
fi
[[ ! -e $site ]] || { source=$("$python" bench/provenance.py) && record "$source"; }
for step in $steps; do
  if [[ ! -e $site || -n $interrupted ]] || ((time_limit - SECONDS < least_seconds)); then
    left+=("$step") failed=1
  else
    run_step "$step" || failed=1
  fi
done
((${#cut[@]} == 0)) || record "Cut short: STEPS='${cut[*]}'"
((${#left[@]} == 0)) || record "Not run: STEPS='${left[*]}'"
((${#left[@]} == 0 || time_limit - SECONDS >= least_seconds)) || record "A step needs $least_seconds s of TIME_LIMIT to start."
record ""
echo "== summary, which is in $archive with the results"
cat "$work/summary"
exit $failed
