"""What `ranks_per_node` requests from the schedulers that have no cluster in these tests."""

import pytest

from hpcnb.backends import load_backend
from hpcnb.control.job_description import describe_engine_job
from hpcnb.experiment.settings import AllocationSettings
from hpcnb.ledger.records import Submission


@pytest.mark.parametrize(
    ("backend", "node_count", "expected_text"),
    [
        ("pbs", 1, "select=1:ncpus=8:mpiprocs=2:ompthreads=4:ngpus=1\n"),
        ("pbs", 3, "select=3:ncpus=8:mpiprocs=2:ompthreads=4:ngpus=1\n"),
        (
            "condor",
            1,
            "request_cpus = 8\n#CONDOR request_memory = 1024\n#CONDOR request_gpus = 1\n",
        ),
    ],
)
def test_ranks_and_a_gpu_fraction_in_the_job_script(tmp_path, backend, node_count, expected_text):
    memory = 1 if backend == "condor" else None
    allocation = AllocationSettings(
        backend, mem_request=memory, ppn=8, nodes=node_count, gpus=0.5, ranks_per_node=2
    )
    submission = Submission("TAG", "runs", 0, 0, 1)
    job = describe_engine_job(str(tmp_path), submission, "job", allocation, "python", {})
    assert expected_text in load_backend(backend, {"PATH": str(tmp_path)}, None).script(job)
