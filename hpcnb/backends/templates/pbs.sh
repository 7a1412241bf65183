#!/bin/sh
#PBS -N {{ "j" if not job.name[0].isalpha() }}{{ job.name }}
{% if is_torque %}
{% if job.count > 1 %}
#PBS -t 0-{{ job.count - 1 }}
{% endif %}
#PBS -r n
#PBS -l nodes={{ job.candidate_hosts[0] if job.candidate_hosts else job.nodes }}:ppn={{ job.ppn }}{{ (":gpus=" ~ job.gpus) if job.gpus }}{% for feature in job.features %}:{{ feature | word }}{% endfor %}

{% if job.megabytes %}
#PBS -l mem={{ job.megabytes * job.nodes }}mb
{% endif %}
{% if job.operating_system %}
#PBS -l opsys={{ systems[0] | lower }}
{% endif %}
{% else %}
{% if job.count > 1 %}
#PBS -J 0-{{ job.count - 1 }}
{% endif %}
{## An array must be rerunnable. ##}
#PBS -r {{ "y" if job.count > 1 else "n" }}
#PBS -l select={{ job.nodes }}:ncpus={{ job.ppn }}
{{- (":mpiprocs=" ~ (job.ranks_per_node or job.ppn)) if job.nodes > 1 or job.ranks_per_node }}
{{- (":ompthreads=" ~ job.ppn // job.ranks_per_node) if job.ranks_per_node }}
{{- (":mem=" ~ job.megabytes ~ "mb") if job.megabytes }}
{{- (":ngpus=" ~ job.gpus) if job.gpus }}
{{- (":host=" ~ job.candidate_hosts[0]) if job.candidate_hosts }}
{{- (":arch=" ~ systems[0] | lower) if job.operating_system }}
{%- for feature in job.features %}:{{ feature | word }}{{ "=True" if "=" not in feature }}{% endfor %}

{% if job.nodes > 1 %}
#PBS -l place=scatter
{% endif %}
{% endif %}
{% if job.seconds %}
#PBS -l walltime={{ "%02d:%02d:%02d" % (job.seconds // 3600, job.seconds // 60 % 60, job.seconds % 60) }}
{% endif %}
{% if job.queue %}
#PBS -q {{ job.queue | word }}
{% endif %}
{% if job.account %}
#PBS -A {{ job.account | word }}
{% endif %}
{% if job.email %}
#PBS -M {{ job.email | word }}
#PBS -m ae{{ "j" if job.count > 1 and not is_torque }}
{% else %}
#PBS -m n
{% endif %}
#PBS -S /bin/sh
#PBS -j oe
{## TORQUE appends -INDEX to an array's path, even to /dev/null. ##}
#PBS -o {{ "pbs.out" if is_torque and job.count > 1 else "/dev/null" }}
{% for directive in job.directives %}
#PBS {{ directive.removeprefix("#PBS ") | line }}
{% endfor %}
export HPCNB_INDEX="{{ ("$PBS_ARRAYID" if is_torque else "$PBS_ARRAY_INDEX") if job.count > 1 else 0 }}" HPCNB_JOB_ID="$PBS_JOBID"
{% include "body.sh" %}
