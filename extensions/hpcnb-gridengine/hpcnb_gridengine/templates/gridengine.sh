#!/bin/sh
#$ -N {{ "" if job.name[0].isalpha() else "j" }}{{ job.name }}
#$ -t 1-{{ job.count }}
#$ -S /bin/sh -r n -j y -o /dev/null -wd /
{% if job.seconds %}
#$ -l h_rt={{ job.seconds }}
{% endif %}
{% if job.megabytes %}
#$ -l h_vmem={{ (job.megabytes + job.ppn - 1) // job.ppn }}M
{% endif %}
{% if job.ppn > 1 %}
#$ -pe {{ parallel_environment | word }} {{ job.ppn }}
{% endif %}
{% if job.queue %}
#$ -q {{ job.queue | word }}
{% endif %}
{% if job.account %}
#$ -P {{ job.account | word }}
{% endif %}
{% for resource in resources %}
#$ -l {{ resource | word }}
{% endfor %}
{% if job.email %}
#$ -M {{ job.email | word }} -m ea
{% endif %}
{% for directive in job.directives %}
#$ {{ directive.removeprefix("#$ ") | line }}
{% endfor %}
export HPCNB_INDEX=$((SGE_TASK_ID - 1)) HPCNB_JOB_ID="$JOB_ID.$SGE_TASK_ID"
{% include "body.sh" %}
