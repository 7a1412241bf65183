"""Claims, which let exactly one process start a job or a run's turn."""

import errno
import os
import threading

import msgspec

from hpcnb.ledger.paths import get_ledger_path
from hpcnb.system import files


class ClaimHolder(msgspec.Struct, frozen=True):
    job: str
    job_id: str = ""


CONTROLLER = ClaimHolder("control")  # holds the claims that were taken to exclude every engine


class Claims:
    """A claim is a hard link to a file that names its holder, so it is created atomically."""

    def __init__(self, dest_dir: str, holder: ClaimHolder) -> None:
        self.directory = get_ledger_path(dest_dir, "claims")
        self.holder = holder
        self._holder_path = ""
        self._lock = threading.Lock()
        self._is_orphaned = False  # the directory may now be another experiment's

    def try_claim(self, name: str) -> bool:
        with self._lock:
            while not self._is_orphaned:
                self._holder_path = self._holder_path or self._create_holder_file()
                try:
                    return files.create_link(self._holder_path, f"{self.directory}/{name}")
                except OSError as error:
                    if error.errno not in (errno.EMLINK, errno.ENOENT):
                        raise
                    self.close()
                    if error.errno == errno.ENOENT and self.holder != CONTROLLER:
                        self._is_orphaned = True

            return False

    def _create_holder_file(self) -> str:
        path = os.path.join(self.directory, f".{files.generate_token()}")
        with open(path, "w") as file:  # the name is unique, and on NFS O_EXCL costs a request
            file.write(f"{self.holder.job} {self.holder.job_id}".rstrip())
        return path

    def read_holder(self, name: str) -> ClaimHolder:
        job, _, job_id = files.read_bytes(f"{self.directory}/{name}").decode().partition(" ")
        return ClaimHolder(job, job_id)

    def fence_claim(self, name: str) -> ClaimHolder:
        """Take the claim if it is free, so that no engine can, and return its holder."""
        return self.holder if self.try_claim(name) else self.read_holder(name)

    def close(self) -> None:
        if self._holder_path:
            files.remove_if_exists(self._holder_path)
            self._holder_path = ""
