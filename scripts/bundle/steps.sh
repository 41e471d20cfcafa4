# shellcheck shell=bash
# Runs the bundle's steps within their time, and writes the report.
# A step's function runs programs through `supervise`, and says how it went with `conclude`.

ONLY=.
# A program that prints nothing for this long is taken to hang.
STALL_SECONDS=45

# start_report FILE HEADING. The report is written however the script ends.
start_report() {
  REPORT=$1
  HEADING=$2
  WORK=$(mktemp -d) || exit
  STEP=
  SUPERVISED=
  BACKGROUND=()
  INTERRUPTED=false
  touch "$WORK/steps" "$WORK/summary" "$WORK/figures"
  printf '%s\n\n' "$HEADING"
  trap finish_report EXIT
  trap interrupt INT TERM HUP
}

interrupt() {
  trap '' INT TERM HUP
  INTERRUPTED=true
  stop_supervised
  if ((${#BACKGROUND[@]})); then kill "${BACKGROUND[@]}" 2>/dev/null; fi
  wait_for_background
  if [[ -n $STEP ]]; then conclude FAILED "interrupted" && record_step; fi
  exit
}

# in_background FUNCTION ARGUMENTS... runs the function in a subshell, which can report only through files.
in_background() {
  as_own_shell "$@" &
  BACKGROUND+=($!)
}

as_own_shell() {
  BACKGROUND=()
  STEP=
  trap interrupt TERM HUP
  "$@"
}

wait_for_background() {
  if ((${#BACKGROUND[@]})); then wait "${BACKGROUND[@]}"; fi
  BACKGROUND=()
}

finish_report() {
  local name steps faults not_run verdict="No step failed"
  stop_supervised
  mapfile -t steps <"$WORK/steps"
  faults=$(grep -c ^FAILED "$WORK/summary")
  not_run=$(grep -o '[0-9]* not run$' "$WORK/summary" | awk '{ sum += $1 } END { print sum + 0 }')
  ((faults == 0)) || verdict="$faults of ${#steps[@]} steps FAILED"
  ((not_run == 0)) || verdict+=", and $not_run of their tests did not run"
  if ((${#steps[@]} == 0)); then verdict="No step's name matches $ONLY" && faults=1; fi
  if $INTERRUPTED; then verdict+=". The run was interrupted" && faults=1; fi
  {
    printf '%s\n\n%s. The run took %d s.\n\n' "$HEADING" "$verdict" $SECONDS
    cat "$WORK/summary" "$WORK/figures"
    for name in "${steps[@]}"; do
      printf '\n======== %s\n' "$name"
      cat "$WORK/$name.log"* | head -c 500000
    done
  } >"$REPORT"
  cat "$WORK/figures"
  printf '\n%s. The report is %s\n' "$verdict" "$REPORT"
  rm -rf "$WORK"
  exit $((faults != 0))
}

# step NAME SECONDS FUNCTION ARGUMENTS...
step() {
  [[ $1 =~ $ONLY ]] || return 0
  STEP=$1
  STEP_START=$SECONDS
  DEADLINE=$((SECONDS + $2))
  LOG=$WORK/$STEP.log
  echo "$STEP" >>"$WORK/steps"
  : >"$LOG"
  conclude FAILED "no time was left for it"
  # A test program still counts the tests that it has no time for.
  if (($2 > 0)) || [[ $3 == run_google_test ]]; then "${@:3}"; fi
  record_step
}

# conclude passed|skipped|FAILED DETAIL
conclude() {
  OUTCOME=$1
  DETAIL=${2:-}
}

record_step() {
  printf '%-7s %-26s %4d s  %s\n' "$OUTCOME" "$STEP" $((SECONDS - STEP_START)) "$DETAIL" | tee -a "$WORK/summary"
  STEP=
}

# Kills every process in the supervised program's Unix session. Killing its process group would not be enough,
# because tests give their children groups of their own.
stop_supervised() {
  local file line fields
  [[ -n $SUPERVISED ]] || return 0
  for file in /proc/[0-9]*/stat; do
    { read -r line <"$file"; } 2>/dev/null || continue
    read -ra fields <<<"${line##*) }"
    if [[ ${fields[3]:-} == "$SUPERVISED" ]]; then kill -KILL "${line%% *}" 2>/dev/null; fi
  done
  SUPERVISED=
}

# supervise OUTPUT COMMAND... appends standard output to OUTPUT, and standard error to the step's log.
# It fails if the command does, with the reason in PROBLEM.
supervise() {
  local program size last_size='' last_change=$SECONDS
  PROBLEM=
  TMPDIR=$WORK setsid "${@:2}" </dev/null >>"$1" 2>>"$LOG" &
  program=$!
  SUPERVISED=$program
  while [[ -z $PROBLEM ]] && kill -0 $program; do
    sleep 0.1
    size=$(stat -c %s "$1" "$LOG")
    if [[ $size != "$last_size" ]]; then last_size=$size && last_change=$SECONDS; fi
    if ((SECONDS - last_change > STALL_SECONDS)); then PROBLEM="printed nothing for $STALL_SECONDS s"; fi
    if ((SECONDS >= DEADLINE)); then PROBLEM="ran out of time"; fi
  done
  stop_supervised
  # A process that is stuck in the driver outlives its kill, so a stopped one is not waited for.
  if [[ -z $PROBLEM ]]; then wait $program || PROBLEM="ended with status $?"; else disown $program; fi
  [[ -z $PROBLEM ]]
} 2>/dev/null

run_program() {
  if supervise "$LOG" "$@"; then conclude passed; else conclude FAILED "$PROBLEM"; fi
}

# Prints the names of the tests that have this mark in the log or its shards' logs, each once.
tests_marked() {
  sed -n "s/^\[ *$1 *\] \([^ ,]*\.[^ ,]*\).*/\1/p" "$LOG"* | sort -u
}

# run_shard LOG FAULTS TESTS COMMAND... runs the tests, which colons separate, and adds each crash or hang
# to the file FAULTS. The tests that remain after one get a new start.
run_shard() {
  local LOG=$1 started='' before last
  until supervise "$LOG" "${@:4}" --gtest_color=no "--gtest_filter=$3-$started"; do
    before=$started
    started=$(tests_marked RUN | paste -sd :)
    if [[ $PROBLEM == "ended with status 1" ]] && tail -n 1 "$LOG" | grep -q 'FAILED TEST'; then break; fi
    last=$(sed -n 's/^\[ RUN *\] //p' "$LOG" | tail -n 1)
    [[ $started != "$before" ]] || last="the program"
    echo >>"$LOG"
    echo "$last $PROBLEM" | tee -a "$LOG" >>"$2"
    if [[ $started == "$before" ]] || ((SECONDS >= DEADLINE)); then break; fi
  done
}

# conclude_tests LISTED-TESTS-FILE FAULTS-FILE
conclude_tests() {
  local faults passed skipped not_run counts
  mapfile -t faults < <(cat "$2" && tests_marked FAILED)
  passed=$(tests_marked OK | wc -l)
  skipped=$(tests_marked SKIPPED | wc -l)
  not_run=$(sort "$1" | comm -23 - <(tests_marked RUN) | tee "$WORK/$STEP.not-run" | wc -l)
  sed 's/^/not run: /' "$WORK/$STEP.not-run" >>"$LOG"
  counts="$passed passed, $skipped skipped, $not_run not run"
  if ((${#faults[@]})); then
    conclude FAILED "$counts$(printf '\n          %s' "${faults[@]}")"
  elif ((not_run > 0)); then
    conclude FAILED "$counts"
  elif ((passed == 0)); then
    conclude skipped "$skipped skipped: $(sed -n '/: Skipped$/{n;p;q}' "$LOG"*)"
  else
    conclude passed "$counts"
  fi
}

# run_google_test SHARDS PROGRAM VARIABLE=VALUE... runs a GoogleTest program in that many parallel shards.
# Each shard gets a list of test names. GTEST_TOTAL_SHARDS is not used, because some tests start their own program
# again, and that copy would inherit the variable and run nothing.
run_google_test() {
  local program=(env "${@:3}" "$BUNDLE/libexec/tests/$2") files=$WORK/$STEP shard tests
  if ! DEADLINE=$((SECONDS + 20)) supervise "$files.listing" "${program[@]}" --gtest_list_tests; then
    conclude FAILED "the program $PROBLEM"
    if grep -q 'libnccl.so.2: cannot open' "$LOG"; then conclude skipped "this machine has no libnccl.so.2"; fi
    return
  fi
  awk '/^[^ ]/ { suite = $1 } /^  / { print suite $1 }' "$files.listing" >"$files.tests"
  : >"$files.faults"
  for ((shard = 0; shard < $1 && SECONDS < DEADLINE; shard++)); do
    tests=$(sed -n "$((shard + 1))~$1p" "$files.tests" | paste -sd :)
    [[ -z $tests ]] || in_background run_shard "$LOG.$shard.txt" "$files.faults" "$tests" "${program[@]}"
  done
  wait_for_background
  conclude_tests "$files.tests" "$files.faults"
}
