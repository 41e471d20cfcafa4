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
  STEPS=()
  SUPERVISED=
  FAULTS=0
  touch "$WORK/summary" "$WORK/figures"
  printf '%s\n\n' "$HEADING"
  trap finish_report EXIT
  trap 'conclude FAILED "interrupted"; record_step; exit' INT TERM HUP
}

finish_report() {
  local name verdict="No step failed"
  stop_supervised
  ((FAULTS == 0)) || verdict="$FAULTS of ${#STEPS[@]} steps FAILED"
  if ((${#STEPS[@]} == 0)); then verdict="No step's name matches $ONLY" && FAULTS=1; fi
  {
    printf '%s\n\n%s. The run took %d s.\n\n' "$HEADING" "$verdict" $SECONDS
    cat "$WORK/summary" "$WORK/figures"
    for name in "${STEPS[@]}"; do
      printf '\n======== %s\n' "$name"
      head -c 500000 "$WORK/$name.log"
    done
  } >"$REPORT"
  cat "$WORK/figures"
  printf '\n%s. The report is %s\n' "$verdict" "$REPORT"
  rm -rf "$WORK"
  exit $((FAULTS != 0))
}

# step NAME SECONDS FUNCTION ARGUMENTS...
step() {
  [[ $1 =~ $ONLY ]] || return 0
  STEP=$1
  STEP_START=$SECONDS
  DEADLINE=$((SECONDS + $2))
  LOG=$WORK/$STEP.log
  STEPS+=("$STEP")
  : >"$LOG"
  conclude FAILED "no time was left for it"
  if (($2 > 0)); then "${@:3}"; fi
  record_step
}

# conclude passed|skipped|FAILED DETAIL
conclude() {
  OUTCOME=$1
  DETAIL=${2:-}
}

record_step() {
  if [[ $OUTCOME == FAILED ]]; then FAULTS=$((FAULTS + 1)); fi
  printf '%-7s %-26s %4d s  %s\n' "$OUTCOME" "$STEP" $((SECONDS - STEP_START)) "$DETAIL" | tee -a "$WORK/summary"
}

# Tests give their children process groups of their own, so what is stopped is the program's session.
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
  if [[ -z $PROBLEM ]]; then wait $program || PROBLEM="ended with status $?"; fi
  [[ -z $PROBLEM ]]
} 2>/dev/null

run_program() {
  if supervise "$LOG" "$@"; then conclude passed; else conclude FAILED "$PROBLEM"; fi
}

# Prints the names of the tests that have this mark in the log, each once.
tests_marked() {
  sed -n "s/^\[ *$1 *\] \([^ ,]*\.[^ ,]*\).*/\1/p" "$LOG" | sort -u
}

# run_google_test PROGRAM VARIABLE=VALUE... After a crash or a hang, the tests that remain get a new start.
run_google_test() {
  local started='' before last faults=() passed skipped
  until supervise "$LOG" env "${@:2}" "$BUNDLE/libexec/tests/$1" --gtest_color=no "--gtest_filter=-$started"; do
    before=$started
    started=$(tests_marked RUN | paste -sd :)
    if [[ $PROBLEM == "ended with status 1" ]] && tail -n 1 "$LOG" | grep -q 'FAILED TEST'; then break; fi
    last=$(sed -n 's/^\[ RUN *\] //p' "$LOG" | tail -n 1)
    [[ $started != "$before" ]] || last="the program"
    faults+=("$last $PROBLEM")
    printf '\n%s\n' "${faults[-1]}" >>"$LOG"
    if [[ $started == "$before" ]] || ((SECONDS >= DEADLINE)); then break; fi
  done
  mapfile -t -O ${#faults[@]} faults < <(tests_marked FAILED)
  passed=$(tests_marked OK | wc -l)
  skipped=$(tests_marked SKIPPED | wc -l)
  if ((${#faults[@]})) || [[ -n $PROBLEM ]]; then
    conclude FAILED "$passed passed, $skipped skipped$(printf '\n          %s' "${faults[@]}")"
  elif ((passed == 0)); then
    conclude skipped "$skipped skipped: $(sed -n '/: Skipped$/{n;p;q}' "$LOG")"
  else
    conclude passed "$passed passed, $skipped skipped"
  fi
}
