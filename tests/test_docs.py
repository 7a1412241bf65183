"""The manual's examples run, its links resolve, and every public name is documented."""

import functools
import importlib.util
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

import hpcnb
from hpcnb.cli.main import build_parser
from hpcnb.experiment.profile import read_profile
from hpcnb.experiment.settings import Settings
from support import require_dependency

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
PUBLIC_MODULES = ["hpcnb", "hpcnb.checkpoint", "hpcnb.sim", "hpcnb.tasks", "hpcnb.telemetry"]
METHOD_DESCRIPTORS = (classmethod, property, functools.cached_property)


def read_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def parametrize_by_page(language):
    pages = [page for page in PAGES if read_code_blocks(page, language)]
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


@parametrize_by_page("python")
def test_python_examples_run(page, working_directory):
    Path("page.py").write_text("\n".join(read_code_blocks(page, "python")))
    result = subprocess.run([sys.executable, "page.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@parametrize_by_page("runlist")
@pytest.mark.filterwarnings("error")
def test_run_lists_can_be_submitted(page, working_directory):
    for text in read_code_blocks(page, "runlist"):
        assert len(hpcnb.submit(hpcnb.parse_runlist(text), dry_run=True))


@parametrize_by_page("sh")
def test_the_command_line_parses_each_example(page):
    text = "".join(read_code_blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^|\| |&& )hpcnb (.*?)(?= &| \||\)| #|$)", text, re.MULTILINE):
        arguments = shlex.split(line)
        assert build_parser(arguments).parse_args(arguments).handler


def test_the_profile_example_is_valid(profile):
    profile(read_code_blocks(ROOT / "docs/settings.md", "toml")[0])
    assert read_profile(["slurm"]).backends["slurm"]["queue"] == "general"


def test_every_setting_is_described():
    text = (ROOT / "docs/settings.md").read_text()
    assert [key for key in Settings().to_values() if f"`{key}`" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=[page.name for page in PAGES])
def test_links_and_anchors_resolve(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text).replace(" ", "-") for text in headings]


def get_public_objects(module_name):
    """Return the objects in a module's `__all__`, and its classes' methods, by qualified name."""
    module = importlib.import_module(module_name)
    objects = {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    for name, value in list(objects.items()):
        classes = reversed(value.__mro__) if isinstance(value, type) else ()
        for base in classes:
            if base.__module__.startswith("hpcnb."):
                objects |= {
                    f"{name}.{member_name}": member
                    for member_name, member in vars(base).items()
                    if not member_name.startswith("_")
                    and (callable(member) or isinstance(member, METHOD_DESCRIPTORS))
                }
    return objects


@pytest.mark.parametrize("module_name", PUBLIC_MODULES)
def test_every_public_name_has_a_docstring(module_name):
    objects = get_public_objects(module_name)
    assert [name for name, value in objects.items() if not value.__doc__] == []


def test_every_public_name_is_on_a_reference_page(tmp_path):
    require_dependency(importlib.util.find_spec("sphinx"), "the `docs` extra")
    command = [sys.executable, "-m", "sphinx", "--quiet", "--conf-dir", "docs", ".", tmp_path]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    html = "".join(page.read_text() for page in tmp_path.glob("docs/reference/*.html"))
    documented_names = set(re.findall(r' id="(?:module-)?(hpcnb[\w.]*)"', html))
    expected_names = {"hpcnb.backends.base.Backend", "hpcnb.backends.base.Backend.submit"}
    for module_name in PUBLIC_MODULES:
        expected_names.update(get_public_objects(module_name))
    assert {"hpcnb.sim.Result.scorecard", "hpcnb.telemetry.Job.series"} <= expected_names
    assert expected_names - documented_names == set()
