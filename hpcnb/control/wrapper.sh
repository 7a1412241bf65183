#!/usr/bin/env bash
# Replaces the engine on a node that has neither hpcnb nor the submit host's files.
# It unpacks a run, executes it, enforces its deadlines, and packs its directory as back.tar.

interrupted=0 timed_out=0 had_background=0 signalled= terminated=
trap 'interrupted=1' TERM
start_time=$(date +%s)

mkdir results && tar -xof run.tar -C results && . results/.hpcnb-variables || exit
tar -xof config.tar -C "results/$HPCNB_RUN" && tar -xof parents.tar -C results || exit
rm -f run.tar config.tar parents.tar
touch unpacked
((${#inputs[@]})) && sleep 1 # so that a change to one has a later time, on any file system
[[ -d $HOME && -w $HOME ]] || export HOME=$PWD
export HPCNB_DEST_DIR=$PWD/results HPCNB_RUN_DIR=$PWD/results/$HPCNB_RUN
export HPCNB_STOP_FILE=$HPCNB_RUN_DIR/$stop_file HPCNB_PARENTS_FILE=$HPCNB_DEST_DIR/.hpcnb-parents
while read -r parent; do
    printf '%s\n' "$HPCNB_DEST_DIR/$parent"
done <results/.hpcnb-parent-runs >"$HPCNB_PARENTS_FILE"
export HPCNB_FAILURES_FILE=$PWD/failures
((stop_at)) && export HPCNB_DEADLINE=$((start_time + stop_at))

# The signal goes only to a process that catches it. It would kill the others.
send_checkpoint_signal() {
    local path stat_line caught number
    number=$(kill -l "$HPCNB_SIGNAL")
    for path in /proc/[0-9]*; do
        read -r stat_line <"$path/stat" && set -- ${stat_line##*) } && [[ $3 == "$group" ]] || continue
        caught=0x$(sed -n 's/^SigCgt:\s*//p' "$path/status")
        # A shell with an EXIT trap catches every fatal signal, such as 26, only to die of it.
        [[ $stat_line == *sh\)\ * ]] && ((caught >> 25 & 1)) && continue
        ((caught >> (number - 1) & 1)) && kill "-$number" "${path#/proc/}" && signalled=1
    done 2>/dev/null
}

# Prints the pid and the session of each live process that has the run's tag, as after `setsid`.
list_tagged_processes() {
    local path stat_line
    for path in $(grep -ls "^Max file locks  *$tag " /proc/[0-9]*/limits); do
        read -r stat_line <"${path%/*}/stat" && set -- ${stat_line##*) } && [[ $1 != Z ]] &&
            echo "${stat_line%% *} $4"
    done 2>/dev/null
}

# Kills the run's daemons, or with `all` every process. Succeeds if there were any others.
kill_remaining_processes() {
    local stat_line pid session status=1
    { read -r stat_line <"/proc/$$/stat" && set -- "$1" ${stat_line##*) }; } 2>/dev/null
    while read -r pid session && [[ $pid ]]; do
        [[ $session == "$5" ]] && status=0
        [[ $session == "$5" && $1 != all ]] || kill -KILL "$pid" 2>/dev/null
    done <<<"$(list_tagged_processes)"
    [[ -e /proc/$$ ]] && return "$status"
    kill -0 -- "-$group" 2>/dev/null
}

# The output goes through a pipe to a file outside the run's directory, which no program truncates.
log=$HPCNB_RUN_DIR/$log displaced_log=$HPCNB_RUN_DIR/$displaced_log log_copies=()
if [[ -e $displaced_log ]]; then
    mv "$displaced_log" output
elif ((reads_log)); then
    : >>"$log" && cp "$log" output && log_copies=("$log")
elif [[ -e $log ]]; then
    mv "$log" output
fi
mkfifo output.pipe || exit
(trap '' TERM; exec tee -a "${log_copies[@]}" <output.pipe >>output) &
relay=$!

set -m # the run gets a process group of its own
(ulimit -Sx "$tag" 2>/dev/null; exec bash "$HPCNB_RUN_DIR/$script") </dev/null >output.pipe 2>&1 &
group=$! poll_seconds=0.02
set +m
while kill -0 "$group" 2>/dev/null; do
    if ((interrupted || (stop_at && SECONDS >= stop_at))); then
        : >>"$HPCNB_STOP_FILE"
        [[ $HPCNB_SIGNAL && ! $signalled ]] && send_checkpoint_signal
    fi
    if ((kill_at && SECONDS >= kill_at && !interrupted)); then
        timed_out=1
        [[ $terminated ]] || { kill -TERM -- "-$group"; terminated=$SECONDS; }
    fi
    [[ $terminated ]] && ((SECONDS > terminated + 3)) && kill -KILL -- "-$group"
    poll_time=$SECONDS
    sleep "$poll_seconds"
    ((SECONDS > poll_time + 3)) && SECONDS=$poll_time # the job was suspended
    poll_seconds=0.25
done
wait "$group"
status=$?

for _ in {1..30}; do kill_remaining_processes daemons && sleep 0.1 || break; done
kill_remaining_processes all && had_background=1
kill -KILL -- "-$group" 2>/dev/null
for _ in {1..100}; do
    kill -0 "$relay" 2>/dev/null || [[ $(list_tagged_processes) ]] || break
    kill_remaining_processes all
    sleep 0.05
done
if [[ ! -e $log ]] || { ((${#log_copies[@]})) && cmp -s output "$log"; }; then
    mv output "$log"
else
    mv output "$displaced_log"
fi
rm -f "$HPCNB_STOP_FILE"
# The run may have deleted its own record of the steps that failed.
steps=$HPCNB_RUN_DIR/.hpcnb-steps
if [[ -e failures ]] && ! tail -c "$(($(wc -c <failures)))" "$steps" 2>/dev/null | cmp -s - failures; then
    cat failures >"$steps"
fi
# The submit host has the inputs already, so one comes back only if the run changed it.
for input in "${inputs[@]}"; do
    [[ $(find "$HPCNB_RUN_DIR/$input" -cnewer unpacked 2>&1) ]] || rm -rf "${HPCNB_RUN_DIR:?}/$input"
done
echo "$status $timed_out $interrupted $had_background $start_time $(date +%s) $(uname -n)" >results/.hpcnb-ending
tar -cf back.part -C results "./$HPCNB_RUN" ./.hpcnb-ending && mv back.part back.tar
