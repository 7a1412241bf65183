#!/bin/sh
#SBATCH --job-name={{ job.name | word }}
#SBATCH --array=0-{{ job.count - 1 }}
#SBATCH --nodes={{ job.nodes }}
{% if job.ranks_per_node %}
#SBATCH --ntasks={{ job.nodes * job.ranks_per_node }}
#SBATCH --ntasks-per-node={{ job.ranks_per_node }}
#SBATCH --cpus-per-task={{ job.ppn // job.ranks_per_node }}
{% elif job.nodes > 1 %}
#SBATCH --ntasks-per-node={{ job.ppn }}
{% else %}
#SBATCH --ntasks=1
#SBATCH --cpus-per-task={{ job.ppn }}
{% endif %}
{% if job.seconds %}
#SBATCH --time={{ (job.seconds + 59) // 60 }}
{% endif %}
{% if job.megabytes %}
#SBATCH --mem={{ job.megabytes }}M
{% endif %}
{% if job.gpus %}
#SBATCH --gres=gpu:{{ job.gpus }}
{% endif %}
{% if job.queue %}
#SBATCH --partition={{ job.queue | word }}
{% endif %}
{% if job.account %}
#SBATCH --account={{ job.account | word }}
{% endif %}
{% if job.features %}
#SBATCH --constraint={{ job.features | join("&") | word }}
{% endif %}
{% if job.email %}
#SBATCH --mail-user={{ job.email | word }}
#SBATCH --mail-type=END,FAIL,ARRAY_TASKS
{% endif %}
{% if job.seconds_to_start %}
#SBATCH --begin=now+{{ job.seconds_to_start + 1 if job.start_time else job.seconds_to_start }}
{% endif %}
{% for directive in job.directives %}
#SBATCH {{ directive.removeprefix("#SBATCH ") | line }}
{% endfor %}
{% if dependency %}
#SBATCH --dependency={{ dependency | word }}
{% endif %}
#SBATCH --output=/dev/null
#SBATCH --no-requeue
export HPCNB_INDEX="$SLURM_ARRAY_TASK_ID" HPCNB_HOST="$SLURMD_NODENAME"
export HPCNB_JOB_ID="${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID{{ ";$SLURM_CLUSTER_NAME" if selects_cluster }}"
{% if job.ranks_per_node %}
{## In Slurm 22.05, srun does not inherit --cpus-per-task. ##}
export SRUN_CPUS_PER_TASK="$SLURM_CPUS_PER_TASK"
{% endif %}
{% include "body.sh" %}
