{## Macros for job scripts. ##}
{% macro prepare_command(job) %}
{% for name, value in job.environment.items() %}
export {{ (name ~ "=" ~ value) | quote }}
{% endfor %}
set -- {{ job.executable | quote }}{% for argument in job.arguments %} {{ argument | quote }}{% endfor %}

{% endmacro %}

{% macro redirect_streams(input, output, error) %}
exec >{{ output | path }} 2>{{ error | path if error and error != output else "&1" }}
exec <{{ (input or "/dev/null") | path }}
{% endmacro %}

{## Forward SIGTERM, because some schedulers send it only to the script. ##}
{% macro supervise_command() %}
exec 3<&0
trap 'hpcnb_terminated=1; kill "$hpcnb_child_pid" 2>/dev/null' TERM
"$@" <&3 3<&- &
hpcnb_child_pid=$!
until wait "$hpcnb_child_pid"; hpcnb_status=$?; ! kill -0 "$hpcnb_child_pid" 2>/dev/null; do :; done
{% endmacro %}
