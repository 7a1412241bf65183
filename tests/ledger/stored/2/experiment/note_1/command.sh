#!/usr/bin/env bash
# hpcnb claim: 1.0.old_1
cd -- "${0%command.sh}." || exit
hpcnb_failed() {
  local step=$2; [[ $2 == *hpcnb_* ]] && step=$hpcnb_name; [[ $step == '(('* ]] && return
  printf '%s %s\0' "$1" "$step" >>"$HPCNB_RUN_DIR/.hpcnb-steps" || kill -KILL $$
  if [[ $1 == 85 || $hpcnb_setup ]]; then exit "$1"; fi
}
set -E; trap 'hpcnb_failed $? "$BASH_COMMAND"' ERR
trap 'exit $(($? == 85 ? 85 : 143))' TERM
hpcnb_setup= HPCNB_RUN_DIR=${HPCNB_RUN_DIR:-$PWD}

export seed=1
cat note.txt
