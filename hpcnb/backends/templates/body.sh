{% import "run.sh" as run %}
{## Shell variables have the prefix hpcnb_, so that `job.environment` does not overwrite them. ##}
{% set uses_scratch = job.file_transfer and not job.working_directory %}
{% if job.exit_records or uses_scratch %}
hpcnb_terminated= hpcnb_scratch=
handle_exit() {
  [ -z "$hpcnb_scratch" ] || rm -rf "$hpcnb_scratch"
{% if signals_entire_group is not defined %}
  sleep 1  # a cancel may signal the program before this shell, and must not write a record
{% endif %}
  [ -z "$hpcnb_terminated" ] || { trap - TERM EXIT; kill $$; }
{% if job.exit_records %}
  echo "$1" >{{ job.exit_records | quote }}/"$HPCNB_INDEX".exit
{% endif %}
}
trap 'handle_exit $?' EXIT
{% endif %}
{% if job.working_directory %}
cd -P {{ job.working_directory | quote }} || exit
{% endif %}
{{ run.redirect_streams(job.input, job.output or "{index}.log", job.error) -}}
{% if uses_scratch %}
hpcnb_scratch=$(mktemp -d) && cd "$hpcnb_scratch" || exit
{% endif %}
{% if job.file_transfer %}
copy_path() {
  [ ! "$1" -ef "$2" ] || return 0
  if [ -d "$1" ]; then mkdir -p "$2" && cp -RL "$1/." "$2"
  else mkdir -p "${2%/*}/" && cp "$1" "$2"; fi
}
{% endif %}
{% for transfer in job.transfers(">") %}
copy_path {{ transfer.local | path }} ./{{ transfer.remote | path }} || exit
{% endfor %}
{{ run.prepare_command(job) -}}
{% if job.exit_records or job.file_transfer %}
{{ run.supervise_command() -}}
{% for transfer in job.transfers("<") %}
copy_path ./{{ transfer.remote | path }} {{ transfer.local | path }} || [ "$hpcnb_status" != 0 ] || hpcnb_status=1
{% endfor %}
exit "$hpcnb_status"
{% else %}
exec "$@"
{% endif %}
