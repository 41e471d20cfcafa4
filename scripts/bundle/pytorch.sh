# shellcheck shell=bash
# Runs the PyTorch sample and the package's tests with the machine's own interpreter, PYTHON.

# python_can CODE REASON skips the step unless the interpreter can run the code.
python_can() {
  supervise "$LOG" "$PYTHON" -c "$1" && return
  if [[ $PROBLEM == ended* ]]; then conclude skipped "$2: $(tail -n 1 "$LOG")"; else conclude FAILED "$PYTHON $PROBLEM"; fi
  false
}

# with_pytorch FUNCTION ARGUMENTS... runs the function if PyTorch can use the GPU. It allows a longer silence, because
# importing PyTorch from a cold disk prints nothing for a long time.
with_pytorch() {
  # shellcheck disable=SC2034 # supervise reads it
  local STALL_SECONDS=180
  local -x PYTHONPATH=$BUNDLE/share/python${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1
  python_can 'import torch; torch.ones(1, device="cuda").add(1).item()' "$PYTHON has no PyTorch that works here" || return
  "$@"
}

# compare_modes SAMPLE-OPTIONS... A missed target is not a failure.
compare_modes() {
  local rows=$WORK/$STEP.rows
  if supervise "$rows" "$PYTHON" "$BUNDLE/share/compare_modes.py" "$BUNDLE/bin/medusa" \
    "$BUNDLE/share/samples/torch/decode.py" "$@"; then
    conclude passed "the tokens are the same in all four modes"
  elif [[ $PROBLEM == "ended with status 1" ]]; then
    conclude FAILED "$(tail -n 1 "$LOG")"
  else
    conclude FAILED "$PROBLEM"
  fi
  if [[ -s $rows ]]; then printf '\n%s, %s\n' "$STEP" "$(cat "$rows")" >>"$WORK/figures"; fi
}

run_package_tests() {
  local tests=$BUNDLE/share/tests/torch left_out=() counts
  python_can 'import pytest' "$PYTHON has no pytest" || return
  supervise "$LOG" env MEDUSA_EMULATOR_DEVICES=2 "$PYTHON" -c 'import torch; exit(torch.cuda.device_count() < 2)' ||
    left_out=(--ignore "$tests/test_ranks.py")
  supervise "$LOG" env MEDUSA_BUILD_DIR="$BUNDLE" "$PYTHON" -m pytest --verbose --color=no -p no:cacheprovider \
    --rootdir "$BUNDLE/share" "$tests" "${left_out[@]}"
  counts="$(grep -c '::.* PASSED' "$LOG") passed, $(grep -cE '::.* (FAILED|ERROR)' "$LOG") failed"
  counts+=${left_out:+", and ranks need two GPUs"}
  if [[ -z $PROBLEM ]]; then conclude passed "$counts"; else conclude FAILED "$counts; pytest $PROBLEM"; fi
}
