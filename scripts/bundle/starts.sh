# shellcheck shell=bash
# Compares normal and restored starts of the sample engine.

# median FIELD KIND prints the median of a number in the engine's reports for that kind of start.
median() {
  sed -n "s/.*\"$1\": *\([-+.e0-9]*\).*/\1/p" "$WORK/$STEP.$2".* | sort -g |
    awk '{ values[NR] = $1 } END { printf "%.3f", values[int((NR + 1) / 2)] }'
}

tokens_in() { tr -d ' \n' <"$1" | grep -o '"tokens":\[[0-9,]*\]'; }

# start_engine NAME COMMAND... keeps the engine's report, and fails the step if the engine fails.
start_engine() {
  printf -- '-- %s\n' "$1" >>"$LOG"
  supervise "$WORK/$STEP.$1" "${@:2}" || { conclude FAILED "$1 $PROBLEM" && false; }
}

print_figures() {
  local field device label
  # The library path can lead to the emulator without --emulate, so the engine is asked what it ran on.
  device=$(sed -n 's/.*"device": *"\([^"]*\)".*/\1/p' "$WORK/$STEP.normal.1")
  if [[ $device == *emulated* ]]; then label=emulated; else label="measured on $device"; fi
  printf '\n%s, %s, median of %d: medusa-sample-llm %s\n' "$STEP" "$label" "$1" "${*:2}"
  printf '  %-22s %12s %12s\n' "" normal restored
  for field in startup_seconds weights_seconds first_token_seconds tokens_per_second; do
    printf '  %-22s %12s %12s\n' $field "$(median $field normal)" "$(median $field restored)"
  done
  printf '  %-22s %12s %12s\n' archive_bytes "" "$(stat -c %s "$WORK/$STEP.medusa")"
}

# compare_starts ROUNDS ENGINE-OPTIONS... times normal and restored starts. The capture comes first and warms the
# driver's caches, so that neither kind of start pays for that.
compare_starts() {
  local engine=("$BUNDLE/bin/medusa-sample-llm" --json "${@:2}") archive=$WORK/$STEP.medusa round expected file
  start_engine capture "$BUNDLE/bin/medusa" capture -o "$archive" -- "${engine[@]}" || return
  for ((round = 1; round <= $1; round++)); do
    start_engine "normal.$round" "${engine[@]}" || return
    start_engine "restored.$round" "$BUNDLE/bin/medusa" run "$archive" --strict -- "${engine[@]}" || return
  done
  tail -n +1 "$WORK/$STEP".{normal,restored}.1 | cut -c 1-2000 >>"$LOG"
  expected=$(tokens_in "$WORK/$STEP.normal.1") || { conclude FAILED "the engine gave no tokens" && return; }
  for file in "$WORK/$STEP".restored.*; do
    if ! grep -q '"restored": *true' "$file" || grep -q '"restored": *false' "$file"; then
      conclude FAILED "a stage was not restored" && return
    elif [[ $(tokens_in "$file") != "$expected" ]]; then
      conclude FAILED "a restored start gave other tokens than the normal one" && return
    fi
  done
  print_figures "$@" >>"$WORK/figures"
  conclude passed "every stage restored, and the tokens are the same"
}
