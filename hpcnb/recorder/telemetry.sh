# telemetry_start and telemetry_stop, for bash. Load with: eval "$(hpcnb telemetry shell)"
# These functions must never fail the job, even under `set -eu`.

telemetry_start() {
    if [[ -n ${_hpcnb_recording:-} ]]; then
        echo "hpcnb telemetry: already recording, so this telemetry_start is ignored" >&2
        return 0
    fi
    local _hpcnb_shell_pid=$BASHPID _hpcnb_signal _hpcnb_previous_trap
    _hpcnb_marker=HPCNB_TELEMETRY_MARK_${BASHPID}_$RANDOM$RANDOM
    if ! _hpcnb_recording=$(
        _hpcnb telemetry start --tree-pid "$_hpcnb_shell_pid" --mark "$_hpcnb_marker=1" "$@"
    ) || [[ $_hpcnb_recording != '{'* ]]; then
        echo "${_hpcnb_recording:+$_hpcnb_recording$'\n'}hpcnb telemetry: nothing is being recorded" >&2
        _hpcnb_recording=
        return 0
    fi
    export "$_hpcnb_marker=1"
    for _hpcnb_signal in EXIT TERM INT; do
        _hpcnb_previous_trap=$(trap -p "$_hpcnb_signal")
        # A subshell lists the traps of its parent, but must not run them.
        [[ $_hpcnb_shell_pid == "$$" ]] || _hpcnb_previous_trap=
        printf -v "_hpcnb_trap_$_hpcnb_signal" %s "$_hpcnb_previous_trap"
        if [[ $_hpcnb_signal == EXIT || $_hpcnb_previous_trap != "trap -- '' "* ]]; then
            trap "_hpcnb_on_$_hpcnb_signal" "$_hpcnb_signal"
        fi
    done
    return 0
}

telemetry_stop() {
    local _hpcnb_status=${1:-$?} _hpcnb_signal _hpcnb_previous_trap
    local _hpcnb_handle=${_hpcnb_recording:-}
    if [[ ! $_hpcnb_status =~ ^[0-9]+$ ]]; then
        echo "hpcnb telemetry: '$_hpcnb_status' is not an exit status" >&2
        _hpcnb_status=
    fi
    if [[ -n $_hpcnb_handle ]]; then
        _hpcnb_recording=
        unset "$_hpcnb_marker"
        # A scheduler's SIGTERM reaches every process of the job, and must not prevent the merge.
        (
            trap '' TERM
            HPCNB_TELEMETRY_LOGGER=1 _hpcnb telemetry stop "$_hpcnb_handle" $_hpcnb_status
        ) || true
    fi
    # Also needed with no recording: a signal's trap can interrupt the call that cleared it.
    for _hpcnb_signal in EXIT TERM INT; do
        # Keep a trap that the script set after telemetry_start.
        if [[ $(trap -p "$_hpcnb_signal") == *_hpcnb_on_* ]]; then
            _hpcnb_previous_trap=_hpcnb_trap_$_hpcnb_signal
            eval "${!_hpcnb_previous_trap:-trap - $_hpcnb_signal}"
        fi
    done
    return "${_hpcnb_status:-0}"
}

_hpcnb_return() { return "$1"; }

_hpcnb_on_EXIT() {
    local _hpcnb_exit_status=$? _hpcnb_trap_fields
    eval "_hpcnb_trap_fields=($_hpcnb_trap_EXIT)" # trap -- COMMAND EXIT
    telemetry_stop "$_hpcnb_exit_status" || true
    # The script's own trap must see the script's status.
    _hpcnb_return "$_hpcnb_exit_status" && :
    eval "${_hpcnb_trap_fields[2]:-}"
}

# telemetry_stop restores the script's trap, so the resent signal has its original effect.
_hpcnb_on_TERM() { telemetry_stop 143 || kill -TERM "$BASHPID"; }
_hpcnb_on_INT() { telemetry_stop 130 || kill -INT "$BASHPID"; }
