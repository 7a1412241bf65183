# shellcheck shell=bash
# Functions for slurm-up.sh and condor-up.sh, which set these variables:
#   DIR              the cluster's directory
#   PROCESS_MARKER   a NAME=VALUE in the environment of each of its daemons
#   TIMEOUT_SECONDS  the limit for wait_until

exit_with_error() { echo "${0##*/}: $*" >&2; exit 1; }

# wait_until DESCRIPTION COMMAND...: poll until COMMAND succeeds.
wait_until() {
    local description=$1 deadline=$((SECONDS + TIMEOUT_SECONDS))
    shift
    until "$@" >/dev/null 2>&1; do
        ((SECONDS < deadline)) || exit_with_error "timed out waiting for $description; see $DIR/log"
        sleep 0.2
    done
}

# The marker distinguishes a daemon from another process that has reused its pid.
is_cluster_process() { grep -qzxF "$PROCESS_MARKER" "/proc/$1/environ" 2>/dev/null; }
has_exited() { ! is_cluster_process "$1"; }

# reset_directory MARKER_FILE: stop any earlier cluster in DIR, and recreate DIR.
reset_directory() {
    if [[ -e $DIR ]]; then
        [[ -f $DIR/$1 ]] || exit_with_error "$DIR exists and was not created by this script"
        stop_cluster
        rm -rf "$DIR"
    fi
    umask 022
    mkdir -p "$DIR"
    touch "$DIR/$1"
}
