# shellcheck shell=bash
# Runs the live experiments of `medusa eval` on the sample engine.

# run_experiment EXPERIMENT OPTIONS... Its tables go into the report, and its files into a folder beside that.
run_experiment() {
  local folder=${REPORT%.txt}-eval
  if supervise "$WORK/$STEP.tables" "$BUNDLE/bin/medusa" eval "$1" -o "$folder" "${@:2}"; then
    conclude passed "its files are in $folder/$1"
  else
    conclude FAILED "$PROBLEM"
  fi
  { printf '\n%s: medusa eval %s\n' "$STEP" "$*" && cat "$WORK/$STEP.tables"; } >>"$WORK/figures"
}
