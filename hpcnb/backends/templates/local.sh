#!/bin/sh
export HPCNB_INDEX="$1" HPCNB_JOB_ID="$$.$HPCNB_LOCAL_JOB"
{% if job.exit_records %}
{## There is no scheduler, so this script enforces the delay and walltime, and kills the job's processes. ##}
trap 'trap "" TERM; kill 0; kill -CONT 0; sleep 2; kill -KILL 0' TERM
{% if job.seconds_to_start %}
sleep {{ job.seconds_to_start }} & wait $!
{% endif %}
{% if job.seconds %}
{ sleep {{ job.seconds }}; echo timeout >{{ job.exit_records | quote }}/"$1".exit; kill $$; } &
{% endif %}
{% set signals_entire_group = true %}{## a cancel signals the whole process group at once ##}
(
{% include "body.sh" %}
) & wait $!
kill -KILL 0
{% else %}
{% include "body.sh" %}
{% endif %}
