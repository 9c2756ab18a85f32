#!/usr/bin/env bash
# Builds, checks and times on a GPU, with no network and the Python on PATH: scripts/gpu.sh [RESULTS [STAGE...]]
# The first three stages say whether both backends are right and how fast the core ops are, within three minutes.
# Every step has a time limit and a log in the results directory. Without a GPU, it is a dry run on the CPU.
set -u
cd "$(dirname "$0")/.." || exit 1
python=${PYTHON:-python3}
results=${1:-results}
all=(build check core tests ops loops sweep layers pipelines models)
stages=("${@:2}")
((${#stages[@]})) || stages=("${all[@]}")
for stage in "${stages[@]}"; do
    [[ " ${all[*]} " == *" $stage "* ]] || { echo "there is no stage '$stage': choose from ${all[*]}" >&2; exit 2; }
done
triton_kernels='tile|noisy|count|select|norm|statistics|coefficient|normalize|activation|residual'
mkdir -p "$results"
: >"$results/summary.txt"
export PYTHONUNBUFFERED=1 HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"

write_summary() { tee -a "$results/summary.txt"; }

run_step() { # name, seconds, command...
    local name=$1 limit=$2 start=$SECONDS outcome=ok unfinished=$results/$1.unfinished.txt
    shift 2
    rm -f "$unfinished"
    # An interrupt, so that pytest still writes what it has.
    timeout --signal=INT --kill-after=4 "$limit" "$@" >"$results/$name.log" 2>&1 || outcome="FAILED ($?)"
    [[ $outcome == ok ]] || ((SECONDS - start < limit)) || outcome="FAILED (out of time)"
    echo "$name: $outcome, $((SECONDS - start)) s: $(tail -n 1 "$results/$name.log")" | write_summary
    if [[ -f $unfinished ]]; then
        { grep '^cut off' "$unfinished"; echo "$(grep -c '^not started' "$unfinished") not started: see $unfinished"; } | write_summary
    fi
}

run_pytest() { # name, seconds, arguments...
    run_step "$1" "$2" "$python" -m pytest -v "--unfinished=$results/$1.unfinished.txt" "${@:3}"
}

json_paths=()
run_benchmarks() { # name, seconds, arguments...  The report is rebuilt each time, so that it exists wherever the run stops.
    local json_path=$results/$1.json
    rm -f "$json_path"
    run_pytest "$@" --suite quick --benchmark-quiet "--benchmark-json=$json_path"
    [[ -s $json_path ]] && json_paths+=("$json_path") || return 0
    run_step report 10 "$python" -m benchmarks.report "${json_paths[@]}" -o "$results/results.md"
}

run_stage_build() { run_step build 75 "$python" setup.py build_ext --inplace; }

run_stage_check() { # side by side, since most of the time is Triton's compiler
    run_step info 55 "$python" -m ddpm_fast info &
    for backend in "${backends[@]}"; do
        for dtype in float32 float16 bfloat16; do
            run_step "check-$backend-$dtype" 55 "$python" -m ddpm_fast check --device "$device" --backend "$backend" --dtype "$dtype" &
        done
    done
    wait
}

run_stage_core() { run_benchmarks core 40 benchmarks/test_ops.py --section core --no-compile; }

run_stage_tests() {
    for tool in "${sanitizers[@]}"; do # without torch's caching allocator, a stray access lands outside an allocation
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 run_step "$tool" 130 compute-sanitizer --tool "$tool" --error-exitcode 1 \
            --kernel-name "regex=ddpm|($triton_kernels)_kernel" "$python" -m ddpm_fast check --device cuda &
    done
    OMP_NUM_THREADS=1 run_pytest tests 130 -n auto --maxprocesses 12 -m 'gpu and not toolchain and not hub'
    wait
}

run_stage_ops() { run_benchmarks ops 125 benchmarks/test_ops.py; }

run_stage_loops() {
    run_benchmarks loops 60 benchmarks/test_loop.py benchmarks/test_libraries.py \
        -k '(test_loop.py and not (cifar_unet and compile)) or (diffusers and 1x4x64x64)'
}

run_stage_sweep() { run_step sweep 55 "$python" -m benchmarks.sweep "$results/sweep.json" --seconds 40; }

run_stage_layers() { run_benchmarks layers 120 benchmarks/test_layers.py; }

run_stage_models() { run_benchmarks models 540 benchmarks/test_layer_models.py; } # torch.compile last here too

run_stage_pipelines() { run_benchmarks pipelines 480 benchmarks/test_pipelines.py; } # torch.compile last, as far as time allows

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    device=cuda backends=(cuda triton) sanitizers=(memcheck racecheck)
else
    device=cpu backends=(cpu) sanitizers=()
    echo "no GPU: dry run on the CPU; the GPU tests skip" | write_summary
fi
for stage in "${stages[@]}"; do "run_stage_$stage"; done
! grep -q FAILED "$results/summary.txt"
