#!/bin/sh
{% import "run.sh" as run %}
#CONDOR universe = {{ universe }}
#CONDOR batch_name = {{ job.name }}
#CONDOR executable = /bin/sh
#CONDOR transfer_executable = false
#CONDOR arguments = job.sh $(Cluster) $(Process)
#CONDOR request_cpus = {{ job.ppn }}
{% if request_memory %}
#CONDOR request_memory = {{ request_memory }}
{% endif %}
{% if job.gpus %}
#CONDOR request_gpus = {{ job.gpus }}
{% endif %}
{% if job.account %}
#CONDOR accounting_group = {{ job.account | word }}
{% endif %}
{% if job.email %}
#CONDOR notify_user = {{ job.email | word }}
{% endif %}
#CONDOR notification = {{ "Complete" if job.email else "Never" }}
#CONDOR want_graceful_removal = false
{% if deferral_time %}
#CONDOR deferral_time = {{ deferral_time }}
#CONDOR deferral_window = 1000000000
{% endif %}
{% if job.seconds %}
#CONDOR periodic_remove = JobStatus == 2 && TransferringOutput =!= true && JobCurrentStartExecutingDate >= JobCurrentStartDate && time() - max({JobCurrentStartExecutingDate, {{ deferral_time }}}) - (CumulativeSuspensionTime ?: 0) > {{ job.seconds }}
{% endif %}
{% if job.shared_files %}
#CONDOR should_transfer_files = NO
{% else %}
#CONDOR should_transfer_files = YES
#CONDOR when_to_transfer_output = {{ "ON_EXIT_OR_EVICT" if job.once else "ON_EXIT" }}
#CONDOR transfer_input_files = job.sh, in.$(Process)
#CONDOR transfer_output_files = out/
{% endif %}
{% for directive in job.directives %}
#CONDOR {{ directive | line }}
{% endfor %}
{% if job.count > 1 %}
#CONDOR periodic_remove = ($(periodic_remove:false)) || HpcnbIsCancelled =?= true
{% endif %}
{% if job.ends_at_memory_limit %}
#CONDOR periodic_remove = ($(periodic_remove:false)) || (JobStatus == 5 && regexp("memory", HoldReason, "i"))
{% endif %}
{% if requirements %}
#CONDOR requirements = ($(requirements:true)) && {{ requirements | join(" && ") }}
{% endif %}
#CONDOR queue {{ job.count }}
export HPCNB_INDEX="$2" HPCNB_JOB_ID="$1.$2" PATH="${PATH:-/usr/local/bin:/usr/bin:/bin}"
{% if job.shared_files %}
{% include "body.sh" %}
{% else %}
{## `in.N/K` is input K. `out/to.K` is merged into the directory of output K, through a symbolic link. ##}
hpcnb_sandbox=$PWD hpcnb_terminated=
mkdir -p out work || exit
{## Since 24.8.1, HOME is copied from the node's password database, and need not exist. ##}
[ -d "$HOME" ] && [ -w "$HOME" ] || export HOME="$hpcnb_sandbox"
{% if job.once %}
if [ -d to.0 ]; then mv to.* out; exit; fi  # restarted after an eviction: return the saved output
{% endif %}
stage_in() {
  set -- "$hpcnb_sandbox/in.$HPCNB_INDEX/$1" "$2"
  if [ -f "$1.tar" ]; then mkdir -p "$2" && tar -xof "$1.tar" -C "$2"
  else mkdir -p "${2%/*}" && mv "$1" "$2"; fi
}
stage_out() {
  [ -e "$2" ] || { echo "hpcnb: the job did not create the output $2" >&2; return 1; }
  mkdir -p "$hpcnb_sandbox/out/to.$1" && set -- "$2" "$hpcnb_sandbox/out/to.$1/$3" || return
  cp -RLl "$@" 2>/dev/null || { rm -rf "$2"; cp -RL "$@"; }
}
{% set stdout_index = job.transfers("<") | length %}
{% set output = "out/to." ~ stdout_index ~ "/" ~ output_paths[stdout_index] | basename if job.output != "/dev/null" else job.output %}
{% if job.error in ("", job.output) %}
{% set error = "" %}
{% elif job.error == "/dev/null" %}
{% set error = job.error %}
{% else %}
{% set error = "out/to." ~ (stdout_index + 1) ~ "/" ~ job.error | basename %}
{% endif %}
mkdir -p out/to.{{ stdout_index }} out/to.{{ stdout_index + 1 }}
{{ run.redirect_streams("in.{index}/" ~ job.transfers(">") | length if job.input else "", output, error) -}}
cd {{ (job.working_directory or "work") | quote }} || exit
{% for transfer in job.transfers(">") %}
stage_in {{ loop.index0 }} ./{{ transfer.remote | path }} || exit
{% endfor %}
{{ run.prepare_command(job) -}}
{% if stages_executable %}
[ -x "$1" ] || { shift; set -- "$hpcnb_sandbox/in.$HPCNB_INDEX/program"/* "$@"; chmod +x "$1"; }
{% endif %}
{{ run.supervise_command() -}}
{% for transfer in job.transfers("<") %}
stage_out {{ loop.index0 }} ./{{ transfer.remote | path }} {{ transfer.local | basename | path }} || [ "$hpcnb_status" != 0 ] || hpcnb_status=1
{% endfor %}
{% if not job.file_transfer and not job.working_directory %}
[ -z "$(ls -A)" ] || mv "$hpcnb_sandbox/work" "$hpcnb_sandbox/out/to.{{ stdout_index + 2 }}"
{% endif %}
exit "$hpcnb_status"
{% endif %}
