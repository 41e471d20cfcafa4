# shellcheck shell=bash
# Finds a model for the sample engine. Source setup.sh first.

# Sets MEDUSA_MODEL to $1 if that is a folder, and otherwise downloads the Hugging Face model of that name.
# shellcheck disable=SC2034  # the caller reads it
medusa_find_model() {
  MEDUSA_MODEL=$1
  [[ ! -d $1 ]] || return 0
  [[ $1 =~ ^[[:alnum:]][^/]*(/[^/]+)?$ ]] || medusa_die "$1 is neither a folder nor the name of a Hugging Face model"
  medusa_say "Fetching $1"
  medusa_pip huggingface_hub
  MEDUSA_MODEL=$("$MEDUSA_PYTHON" "$MEDUSA_ROOT/scripts/lib/download_model.py" "$1") ||
    medusa_die "cannot fetch $1; --model also takes a folder"
}
