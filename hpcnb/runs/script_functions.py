"""The bash functions behind the calls of `experiment/shell_hooks.py` and `shell_steps.py`.

They run under bash 3.2, and under any options that a command sets, such as `set -eu`. The last
argument of each call is `$_`, which bash thereby restores.
"""

from hpcnb.runs.layout import CONTINUE_STATUS, FAILED_STEPS_FILE
from hpcnb.runs.outcome import PROVISIONAL_PREFIX, VERBATIM_PREFIX

LOG_SYNC_VARIABLE = "HPCNB_LOG_SYNC_FD"
# Names a second record of the failed steps, outside the directory that the run may clear.
FAILURES_VARIABLE = "HPCNB_FAILURES_FILE"

EXIT_STATUS_VARIABLE = "hpcnb_exit_on"  # a further status that ends the script, as 85 does

# If a failure cannot be recorded, the run is killed so that it cannot appear done.
RECORD_FUNCTION = rf"""hpcnb_in_setup= hpcnb_in_condition= HPCNB_RUN_DIR=${{HPCNB_RUN_DIR:-$PWD}}
hpcnb_record() {{
  printf '%s %s\0' "$1" "$2" >>"$HPCNB_RUN_DIR/{FAILED_STEPS_FILE}" &&
    printf '%s %s\0' "$1" "$2" >>"${{{FAILURES_VARIABLE}:-/dev/null}}" || kill -KILL $$
  [ "$1" != {CONTINUE_STATUS} ] && [ "$1" != "${{{EXIT_STATUS_VARIABLE}-}}" ] || exit "$1"
}}
"""
# Status 141 is SIGPIPE, which is no failure in an earlier stage or in a subshell that writes to a
# pipe. Status 0 retracts a record of the ERR trap, which bash also runs within `! { ...; }`.
CHECK_FUNCTION = f"""hpcnb_check() {{
  local status=$? step=$1 failure=; shift
  (($# > 1)) || set -- "$status" ''
  hpcnb_statuses=("$@")
  while (($# > 1)); do
    case $1 in
      0) ;;
      {CONTINUE_STATUS}) hpcnb_record "$1" "$step" ;;
      141) [[ $# != 2 || $BASH_SUBSHELL.${{BASHPID-$$}} != 0.$$ && -p /dev/fd/1 ]] || failure=$1 ;;
      *) failure=$1
    esac
    shift
  done
  if [[ $failure && ! ${{hpcnb_in_condition-}} ]]; then
    hpcnb_record "$failure" "$step"; [[ ! ${{hpcnb_in_setup-}} ]] || exit "$failure"
  elif [[ $failure && ${{hpcnb_is_provisional-}} ]]; then
    hpcnb_record 0 ''
  fi
  hpcnb_is_provisional=
  return "$status"
}}
"""
# The engine replies once all earlier output is in the log, which the next step may read.
SYNCING_CHECK_FUNCTION = CHECK_FUNCTION.replace(
    '  return "$status"',
    f"""  [[ ! ${{{LOG_SYNC_VARIABLE}-}} ]] ||
    {{ echo >&"${LOG_SYNC_VARIABLE}" && read -r -u "${LOG_SYNC_VARIABLE}" step; }} 2>/dev/null
  return "$status\"""",
)
CONDITION_FUNCTION = 'hpcnb_check_condition() { hpcnb_in_condition=1 hpcnb_check "$@"; }\n'

# bash exits only the subshell that reads the variable. Its parent would use the empty output.
UNSET_FUNCTION = rf"""hpcnb_unset() {{
  hpcnb_record 1 "{VERBATIM_PREFIX}the variable \$$1 is not set"; echo 'is not set'
  ((BASH_SUBSHELL < 2)) || kill -KILL -- -$$ 2>/dev/null || kill -KILL $$
}}
"""

# The ERR trap covers what has no check: a checkpoint's status in a sourced file, the steps of an
# `eval`, and a step after which `set -e` or the command's own handler exits.
# It has no `[[`, which would change BASH_COMMAND for the command's handler in bash 4.2.
ERROR_FUNCTION = f"""hpcnb_handle_error() {{
  local status=$? step=${{1##*hpcnb_*}}
  if [ "$status" = {CONTINUE_STATUS} ]; then hpcnb_record "$status" "$step"; fi
  [ "$status" != 141 ] && [ "$BASH_SUBSHELL${{hpcnb_in_condition-}}" = 0 ] || return "$status"
  [ "${{BASH_SOURCE[1]-}}" = "$0" ] && [ "${{#BASH_SOURCE[@]}}" -le "$hpcnb_depth" ] &&
    [ "${{1:0:2}}" != '((' ] || [ -o errexit ] || return "$status"
  hpcnb_record "$status" "{PROVISIONAL_PREFIX}$step"; hpcnb_is_provisional=1
  return "$status"
}}
"""
ERROR_TRAP = """hpcnb_depth=$((${#BASH_SOURCE[@]} + 1)); set -E
trap '{ hpcnb_handle_error "$BASH_COMMAND" "$_" && : "$_"; } 2>/dev/null' ERR
"""
# With the command's own ERR trap, `set -E` is the command's choice, and any depth counts.
USER_ERROR_TRAP_SETUP = "hpcnb_depth=9999\n"

# bash runs a trap after the current program exits, which lets that program save a checkpoint.
TERMINATION_TRAP = f"trap 'exit $(($? == {CONTINUE_STATUS} ? {CONTINUE_STATUS} : 143))' TERM\n"

# The builtin `wait` with no arguments succeeds even if jobs failed, and discards their statuses.
# A job that was stopped with `kill` has not failed, and a status that `wait` returns is left to
# the command. A subshell inherits `hpcnb_jobs`, so each entry begins with the job's parent.
# Only `command wait` can be interrupted by a trap in bash 4.2, but in 3.2 it triggers `set -e`.
JOB_FUNCTIONS = """hpcnb_wait() {
  if [[ $BASH_VERSINFO == 3 && -o errexit ]]; then builtin wait "$@"; else command wait "$@"; fi
}
hpcnb_add_job() {
  [[ ${hpcnb_in_condition-} ]] || hpcnb_jobs[$!]="${BASHPID-$BASH_SUBSHELL} $1"
}
hpcnb_reap_jobs() {
  local previous_status=$? pid status
  for pid in "${!hpcnb_jobs[@]}"; do
    [[ ${hpcnb_jobs[pid]} == "${BASHPID-$BASH_SUBSHELL} "* ]] || continue
    if [[ ! ${hpcnb_is_waiting-} ]] && kill -0 "$pid"; then continue; fi
    status=0; hpcnb_wait "$pid" || status=$?
    if kill -0 "$pid"; then ((status > 128)) && return "$status"; continue; fi
    if [[ ${hpcnb_returned-} == *" $status "* ]]; then
      hpcnb_returned=${hpcnb_returned/ $status /}
    elif ((status && status != 143)); then
      hpcnb_record "$status" "a background job: ${hpcnb_jobs[pid]#* }"
    fi
    unset 'hpcnb_jobs[pid]'
  done 2>/dev/null
  return "$previous_status"
}
wait() {
  local status=0 pid
  if (($# == 0)); then hpcnb_is_waiting=1 hpcnb_reap_jobs && hpcnb_wait; return; fi
  hpcnb_wait "$@" || status=$?
  for pid; do :; done
  if [[ $1 == -n || $pid == *[!0-9]* ]]; then ((!status)) || hpcnb_returned+=" $status "
  elif ! kill -0 "$pid" 2>/dev/null; then unset "hpcnb_jobs[${pid:-0}]"; fi
  return "$status"
}
"""
# An earlier stage of a background pipeline runs below a subshell, which forwards `kill`.
STAGE_FUNCTIONS = """hpcnb_start_stage() {
  local status=$?; hpcnb_is_killed=; trap hpcnb_is_killed=1 TERM; return "$status"
}
hpcnb_wait_for_stage() {
  trap 'kill $!; exit 143' TERM
  [[ ! $hpcnb_is_killed ]] || { kill $!; exit 143; }
  local status=0; hpcnb_wait $! || status=$?
  case $status in 0|141|143) ;; *) [[ ${hpcnb_in_condition-} ]] || hpcnb_record "$status" "$1"; esac
  return "$status"
}
"""
# An exported function has checks, so a child shell needs the functions that they call.
EXPORT_FUNCTIONS = """export HPCNB_RUN_DIR
for hpcnb_name in $(declare -F); do [[ $hpcnb_name != hpcnb_* ]] || export -f "$hpcnb_name"; done
"""
