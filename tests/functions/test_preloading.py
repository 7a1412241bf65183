"""What a template preloads. No text here may look like an assignment to the environment."""

import os

import pytest

from programs import collect_values, write_file

pytestmark = pytest.mark.usefixtures("working_directory")


@pytest.fixture
def install_library(working_directory, monkeypatch):
    """A function that installs the module `library`, which records the pid that imports it."""
    directory = working_directory / "site-packages"
    monkeypatch.syspath_prepend(directory)

    def write_library(source=""):
        write_file(directory / "library.py", f"import os\nPID = os.getpid()\n{source}")

    return write_library


def is_library_preloaded():
    import library

    return os.getpid() != library.PID


def test_later_runs_have_their_libraries_preloaded_and_their_own_process(install_library):
    install_library("calls = []")

    def inspect_process(seed):
        import library

        library.calls.append(seed)
        return [is_library_preloaded(), library.calls, os.getpid()]

    is_preloaded, calls, pids = zip(*collect_values(inspect_process), strict=True)
    assert is_preloaded == (False, True, True, True)
    assert calls == ([0], [1], [2], [3]) and len(set(pids)) == 4


@pytest.mark.parametrize(
    "source",
    [
        "import threading, time; threading.Thread(target=time.sleep, args=[9], daemon=1).start()",
        "import socket; connection = socket.socketpair()",
        "import random; generator = random.Random()",
        "import numpy; generator = numpy.random.default_rng()",
        "import random; random.random()",
        "assert os.environ['HPCNB_RUN']",
        "import pathlib; os.path.exists('command.sh') and pathlib.Path('command.sh').read_text()",
    ],
)
def test_a_library_that_is_unsafe_to_fork_is_imported_by_each_run(install_library, source):
    install_library(source)
    assert collect_values(is_library_preloaded, 3) == [False] * 3


def test_a_variable_that_only_later_runs_set_before_an_import_takes_effect(
    install_library, run_cells
):
    install_library("DEVICE = os.environ.get('DEVICE')")
    assignment = "os.environ['DEVICE']" + " = str(seed)"
    write_file(
        "devices.py",
        f"import os\ndef read_device(seed):\n    if seed: {assignment}\n"
        "    import library\n    return [library.DEVICE]\n",
    )
    run_cells("""
        import site; site.addsitedir("site-packages")
        from devices import read_device
        assert collect_values(hpcnb.sweep("r", read_device, range(3)), slots=1) == [
            [None], ["1"], ["2"]
        ]
    """)


def test_a_variable_that_is_set_through_an_alias_takes_effect(install_library):
    install_library("DEVICE = os.environ.get('DEVICE')")

    def read_device_through_an_alias(seed):
        variables = os.environ
        variables["DEVICE"] = str(seed)
        import library

        return library.DEVICE

    assert collect_values(read_device_through_an_alias, 3) == ["0", "1", "2"]


@pytest.mark.parametrize(
    ("setup", "is_forked", "expected_text"),
    [
        ('export TEXT="$HOME/a"; unset OTHER', True, f"{os.environ.get('HOME')}/a"),
        ("export TEXT=$seed", False, "2"),
        ("export TEXT=$HPCNB_RUN", False, "r_2"),
        ("export TEXT='a;b'", False, "a;b"),
        ("TEXT=$(basename $PWD); export TEXT", False, "r_2"),
    ],
)
def test_a_setup_is_shared_only_if_it_is_the_same_for_each_run(
    install_library, setup, is_forked, expected_text
):
    install_library()
    values = collect_values(lambda: [is_library_preloaded(), os.environ["TEXT"]], 3, setup=setup)
    assert values[2] == [is_forked, expected_text]


def test_pandas_is_preloaded_for_a_function_that_uses_a_module_of_the_user():
    def inspect_modules():
        was_imported = "pandas" in vars(os.sys)["modules"]
        import pandas  # noqa: F401

        return [was_imported, is_library_preloaded.__name__]

    assert collect_values(inspect_modules, 2)[1] == [True, "is_library_preloaded"]
