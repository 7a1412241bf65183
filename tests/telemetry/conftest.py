from recorder.fixtures import isolated_environment, job_files  # noqa: F401
