"""Validation and normalization of `JobDescription`."""

from pathlib import Path

import pytest

from hpcnb import Error, JobDescription
from hpcnb.backends.job import Transfer

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"file_transfer": ["a >> b"]}, "appending with >>"),
        ({"file_transfer": ["a<<b"]}, "appending with <<"),
        ({"file_transfer": ["a b"]}, "LOCAL > REMOTE"),
        ({"file_transfer": ["a > ../b"]}, "inside the job's working directory"),
        ({"file_transfer": ["https://example.org/a > b"]}, "URLs"),
        ({"arguments": "-n 3"}, r"list, such as \['-n', '3'\]"),
        ({"environment": {"A B": "1"}}, "not a valid variable name"),
        ({"environment": ["A"]}, "NAME=VALUE"),
        ({"count": 0}, "count"),
        ({"count": 2, "output": "out"}, "add {index}"),
        ({"architecture": "x86-64"}, "did you mean 'x86_64'"),
        ({"operating_system": "Windows_XP"}, "operating_system"),
        ({"candidate_hosts": ['a" || true']}, "candidate_hosts"),
        ({"queue": "a\n#SBATCH -x"}, "queue"),
        ({"start_time": "noon"}, "start_time"),
        ({"walltime": -1}, "walltime"),
    ],
)
def test_invalid_description_is_rejected_by_field_name(fields, expected_message):
    with pytest.raises(Error, match=expected_message):
        JobDescription(executable="true", **fields)


def test_saga_value_formats_are_accepted():
    job = JobDescription(
        executable=Path("a"), arguments=[1], environment=["A=b=c"], file_transfer="a>b > c/"
    )
    assert (job.executable, job.arguments, job.environment) == ("a", ("1",), {"A": "b=c"})
    assert job.file_transfer == (Transfer("a>b", ">", "c"),)
