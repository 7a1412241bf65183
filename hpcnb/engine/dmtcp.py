"""Transparent checkpoints through DMTCP."""

import contextlib
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

import msgspec

from hpcnb.runs import layout
from hpcnb.runs.outcome import SegmentResult
from hpcnb.system import files
from hpcnb.system.durability import sync_tree
from hpcnb.system.log import log_os_errors

_KIND = "dmtcp"


def _get_image_directory(manifest_path: str) -> str:
    return f"{manifest_path}.images"


def _compute_image_digests(manifest_path: str) -> dict[str, str]:
    directory, digests = Path(_get_image_directory(manifest_path)), {}
    for path in sorted(filter(Path.is_file, directory.rglob("*"))):
        with path.open("rb") as file:
            name = str(path.relative_to(directory))
            digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests


def _is_checkpoint_intact(manifest_path: str) -> bool:
    with log_os_errors(f"verify {manifest_path}"), contextlib.suppress(ValueError):
        stored_digests = msgspec.json.decode(files.read_bytes(manifest_path))
        return bool(stored_digests == _compute_image_digests(manifest_path))
    return False


def _delete_checkpoint(manifest_path: str) -> None:
    files.remove_if_exists(manifest_path)
    shutil.rmtree(_get_image_directory(manifest_path), ignore_errors=True)


class DmtcpSession:
    """One segment under DMTCP.

    Images contain their directory's path, so that cannot be renamed into position. A checkpoint
    is complete once its manifest `dmtcp.N` is written beside `dmtcp.N.images`.
    """

    def __init__(self, run_directory: str, environment: dict[str, str]) -> None:
        self._directory = os.path.join(run_directory, layout.CHECKPOINT_DIRECTORY)
        self._environment = environment
        self._port_path, self._exit_path = f"{self._directory}/port", f"{self._directory}/exit"
        self._saved_manifests = [path for _, path in layout.list_checkpoints(run_directory, _KIND)]
        self._next_manifest = layout.get_next_checkpoint_path(run_directory, _KIND)
        self._was_running = False
        self._checkpoint_request: subprocess.Popen[bytes] | None = None

    def _find_program(self, name: str) -> str:
        if path := shutil.which(name, path=self._environment.get("PATH")):
            return path
        raise FileNotFoundError(f"{name} is not on PATH")

    def build_command(self, shell_command: list[str]) -> list[str]:
        """Return the command that starts or restores the shell; [] if no checkpoint is intact."""
        _delete_checkpoint(self._next_manifest)
        os.makedirs(self._directory, exist_ok=True)
        image_directory = _get_image_directory(self._next_manifest)
        os.mkdir(image_directory, 0o700)  # an image contains the environment, with its secrets
        files.remove_if_exists(self._port_path)
        files.remove_if_exists(self._exit_path)
        options = ["--new-coordinator", "--coord-port", "0", "--port-file", self._port_path]
        # Unlike --ckptdir, this also reaches a restart's coordinator, which writes the last file.
        self._environment["DMTCP_CHECKPOINT_DIR"] = image_directory
        if not self._saved_manifests:
            # A program that DMTCP kills exits 0, so only this file shows that it finished.
            wrapper = [shell_command[0], "-c", '"$@"; echo $? >"$0"', self._exit_path]
            launcher = self._find_program("dmtcp_launch")
            return [launcher, *options, "--no-gzip", *wrapper, *shell_command]
        for index, manifest_path in enumerate(self._saved_manifests):
            if _is_checkpoint_intact(manifest_path):
                for corrupt_manifest in self._saved_manifests[:index]:
                    _delete_checkpoint(corrupt_manifest)
                del self._saved_manifests[:index]
                images = sorted(map(str, Path(_get_image_directory(manifest_path)).glob("*.dmtcp")))
                return [self._find_program("dmtcp_restart"), *options, *images]
        return []

    def _build_request(self, option: str) -> list[str]:
        port = str(int(files.read_bytes(self._port_path)))
        return [
            self._find_program("dmtcp_command"),
            "--coord-host",
            "localhost",
            "-p",
            port,
            option,
        ]

    def _find_checkpoint_option(self) -> str:
        """DMTCP 2 reads only the first letter of --kcheckpoint, and kills with no checkpoint."""
        command = [self._find_program("dmtcp_command"), "--help"]
        reply = subprocess.run(command, capture_output=True, timeout=5)
        is_current = b"--kcheckpoint" in reply.stdout + reply.stderr
        return "--kcheckpoint" if is_current else "--xcheckpoint"

    def poll_coordinator(self, should_stop: bool) -> None:
        """Detect that the program is running, and checkpoint it once it should stop."""
        with (
            log_os_errors("contact DMTCP's coordinator", FileNotFoundError),
            contextlib.suppress(ValueError, subprocess.TimeoutExpired),
        ):
            request = self._checkpoint_request
            if not self._was_running:
                command = self._build_request("--status")
                reply = subprocess.run(command, capture_output=True, timeout=5)
                self._was_running = b"RUNNING=yes" in reply.stdout
            elif should_stop and (request is None or request.poll()):
                # Killing together with the checkpoint prevents output from being written twice.
                command = self._build_request(self._find_checkpoint_option())
                self._checkpoint_request = subprocess.Popen(command, stdout=subprocess.DEVNULL)

    def correct_result(self, result: SegmentResult) -> None:
        """Replace DMTCP's exit status with the real outcome, once no process of the run is left."""
        if self._checkpoint_request:
            self._checkpoint_request.kill()
            self._checkpoint_request.wait()
        names = os.listdir(_get_image_directory(self._next_manifest))
        has_partial_image = any(name.endswith(".temp") for name in names)
        obsolete_manifests = [self._next_manifest]
        exit_text = os.path.exists(self._exit_path) and files.read_bytes(self._exit_path).strip()
        if exit_text:
            result.exit_status = int(exit_text)
            # The program has its own checkpoint, or needs none.
            if result.requests_continuation or not (result.exit_status or result.failed_steps):
                obsolete_manifests += self._saved_manifests
        elif "dmtcp_restart_script.sh" in names and not has_partial_image:
            sync_tree(self._directory)
            digests = _compute_image_digests(self._next_manifest)
            files.write_atomically(self._next_manifest, msgspec.json.encode(digests))
            result.exit_status = layout.CONTINUE_STATUS
            obsolete_manifests = self._saved_manifests[1:]
        elif self._saved_manifests and not self._was_running:
            result.restore_failed = True
        elif result.timed_out:
            result.error_message = "DMTCP did not finish a checkpoint before the limit; see its log"
        else:
            result.error_message = "DMTCP ended the program before it finished; see its log"
        for manifest_path in obsolete_manifests:
            _delete_checkpoint(manifest_path)
