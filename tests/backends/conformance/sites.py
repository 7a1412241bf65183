"""The sites on which conformance cases run, each case in a separate process.

HTCondor and PBS reject jobs from root, so under root their cases run as an unprivileged user.
"""

import contextlib
import os
import pwd
import shutil
import site
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

import hpcnb
from backends.conformance import runner
from clusters.condor import USER, CondorPool, require_condor
from hpcnb import backends

TESTS_DIRECTORY = Path(__file__).parents[2]
PACKAGE_DIRECTORY = Path(hpcnb.__file__).parent
SPECIAL_DIRECTORY_NAME = """a b'c"d$e$(f)%j,g;é=λ"""
COMPILE_PROGRAM = """
import compileall, hpcnb, jinja2, pandas, psutil
compileall.compile_dir(hpcnb.__path__[0], quiet=1)
"""


def _get_user_options(user):
    """Return the keywords with which `subprocess.run` runs as `user`."""
    if not user:
        return {}
    account = pwd.getpwnam(user)
    return {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}


def _can_run_code(user, python, code):
    options = _get_user_options(user)
    try:
        result = subprocess.run(
            [python, "-c", code], cwd="/", env={}, capture_output=True, **options
        )
    except PermissionError, FileNotFoundError:
        return False
    return result.returncode == 0


def _copy_installation(user, directory):
    """Copy hpcnb, its dependencies and the tests for `user`. Return the Python and tests paths."""
    version_check = f"import sys; assert sys.version_info[:2] == {sys.version_info[:2]}"
    candidates = (os.path.realpath(sys.executable), "/usr/bin/python3")
    base_python = next(path for path in candidates if _can_run_code(user, path, version_check))
    subprocess.run([base_python, "-m", "venv", "--without-pip", directory / "venv"], check=True)
    for source in (PACKAGE_DIRECTORY, TESTS_DIRECTORY):
        shutil.copytree(source, directory / "source" / source.name)
    subprocess.run(["chmod", "-R", "a+rX", directory], check=True)
    copy_operands = [sysconfig.get_path("purelib"), directory / "packages"]
    if subprocess.run(["cp", "-al", *copy_operands], capture_output=True).returncode:
        subprocess.run(["cp", "-aT", "--remove-destination", *copy_operands], check=True)
    site_packages = site.getsitepackages([str(directory / "venv")])[0]
    Path(site_packages, "copies.pth").write_text(f"{directory}/source\n{directory}/packages\n")
    return str(directory / "venv/bin/python"), directory / "source" / TESTS_DIRECTORY.name


class Site:
    """A user, an installation of hpcnb that the user can read, and a site profile."""

    def __init__(self, name, user=None):
        self.name, self.user = name, user
        self.profile_text = f'backend = "{name}"\n'
        self.environment = {}
        # On a real cluster, TMPDIR must be on a file system that the nodes share.
        self.directory = Path(tempfile.mkdtemp(prefix="hpcnb-site-"))
        self.directory.chmod(0o755)
        self.python, self.tests_directory = sys.executable, TESTS_DIRECTORY
        if user:
            if not _can_run_code(user, self.python, f"import hpcnb, msgspec; open({__file__!r})"):
                self.python, self.tests_directory = _copy_installation(user, self.directory)
            # The user cannot write bytecode, and would otherwise compile pandas for every case.
            subprocess.run([self.python, "-I", "-c", COMPILE_PROGRAM], check=True)

    def run_case(self, case):
        home_directory = Path(tempfile.mkdtemp(dir=self.directory))
        working_directory = home_directory / SPECIAL_DIRECTORY_NAME
        working_directory.mkdir()
        profile_path = home_directory / "profile.toml"
        profile_path.write_text(f"{self.profile_text}grace_seconds = 2\nwatchdog_seconds = 4")
        if self.user:
            shutil.chown(home_directory, self.user)
            shutil.chown(working_directory, self.user)
        environment = os.environ | self.environment
        environment |= {
            "HOME": str(home_directory),
            "XDG_STATE_HOME": str(working_directory / "state"),
            "HPCNB_PROFILE": str(profile_path),
            "PYTHONPATH": str(self.tests_directory),
            "PATH": f"{Path(self.python).parent}:{os.environ['PATH']}",
        }
        result = subprocess.run(
            [self.python, "-m", runner.__name__, case.__module__, case.__name__, self.name],
            cwd=working_directory,
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            **_get_user_options(self.user),
        )
        if result.returncode:
            pytest.fail(result.stdout, pytrace=False)


def _require_backend(name):
    is_installed = name in backends.list_installed_backends()
    if not (is_installed and backends.get_backend_class(name)(os.environ).is_present()):
        pytest.skip(f"this machine does not submit to {name}")


def _list_hidden_directories(test_site):
    """Return the submit host's directories that the site's jobs must be unable to access."""
    if test_site.name != runner.STAGING_SITE_NAME:
        return []
    if test_site.python == sys.executable:
        return [test_site.directory, PACKAGE_DIRECTORY, sysconfig.get_path("purelib")]
    return [test_site.directory]


@contextlib.contextmanager
def open_site(name, request):
    """Yield the `Site` called `name`, and run its scheduler if that is Slurm or HTCondor."""
    accepts_root = name in ("local", "slurm")
    if name.startswith("condor"):
        require_condor()
    elif not accepts_root:
        _require_backend(name)
    with contextlib.ExitStack() as stack:
        test_site = Site(name, USER if os.geteuid() == 0 and not accepts_root else None)
        stack.callback(shutil.rmtree, test_site.directory, ignore_errors=True)
        if name == "slurm":
            cluster = request.getfixturevalue("slurm_cluster")
            test_site.environment = {"SLURM_CONF": cluster.config_path}
        elif name.startswith("condor"):
            pool = stack.enter_context(CondorPool(_list_hidden_directories(test_site)))
            test_site.environment = pool.environment
            # hpcnb must detect both the backend and whether files are shared.
            test_site.profile_text = f'scheduler_bin = "{pool.bin_directory}"\n'
        yield test_site
