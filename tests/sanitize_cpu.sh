#!/bin/bash
# Runs the CPU tests under AddressSanitizer and UBSan, once for each instruction set that the processor has.
# It needs GCC, and leaves the installed package alone. Arguments go to pytest, in place of the default selection.
set -euo pipefail
cd "$(dirname "$0")/.."
package=$(mktemp -d)
trap 'rm -rf "$package"' EXIT

CXXFLAGS="-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all" CMAKE_BUILD_TYPE=None PACKATTN_CUDA=0 \
    python -m pip install --quiet --no-deps --target "$package" .

# The rest of the suite tests Python, compilers and sizes, and would take long.
[ $# -gt 0 ] || set -- tests/attention/test_{accuracy,dropout,errors,intervals,isolation,layouts,options,plans,random,rows,trees}.py tests/cpu/test_{cpu_eager,cpu_kernels,cpu_plan,cpu_threads}.py tests/pytorch/test_replay.py \
    tests/linear/test_linear_{accuracy,cpu,errors,paths}.py

widest=$(env -u ATEN_CPU_CAPABILITY python -c "import torch; print(torch.backends.cpu.get_cpu_capability())")
capabilities=(default)
[[ $widest != AVX* ]] || capabilities+=(avx2)
[[ $widest != AVX512 ]] || capabilities+=(avx512)

# Python is not instrumented, so the runtime must load first, and libstdc++ with it for C++ exceptions.
runtime="$("${CXX:-c++}" -print-file-name=libasan.so) $("${CXX:-c++}" -print-file-name=libstdc++.so)"
for capability in "${capabilities[@]}"; do
    echo "ATEN_CPU_CAPABILITY=$capability"
    ATEN_CPU_CAPABILITY=$capability LD_PRELOAD=$runtime ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=$package \
        python -m pytest --quiet --capture=sys -k "not cuda" "$@"
done
