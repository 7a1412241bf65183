"""A real JupyterLab server on an ephemeral port, and a real Chromium."""

import json
import os
import secrets
import shutil
import subprocess
import sys

import nbformat
import pytest
lazy from playwright.sync_api import expect, sync_playwright

from support import require_dependency, wait_until

LAB_SETTINGS = {
    "@jupyterlab/apputils-extension:notification": {"fetchNews": "false", "checkForUpdates": False},
    "@jupyterlab/apputils-extension:themes": {"adaptive-theme": True},
    "@jupyterlab/notebook-extension:tracker": {"windowingMode": "none"},
}
SUBDIRECTORY_BY_VARIABLE = {
    "JUPYTER_CONFIG_DIR": "config",
    "JUPYTER_DATA_DIR": "data",
    "JUPYTER_RUNTIME_DIR": "runtime",
    "JUPYTERLAB_SETTINGS_DIR": "settings",
    "JUPYTERLAB_WORKSPACES_DIR": "workspaces",
    "IPYTHONDIR": "ipython",
    "XDG_CONFIG_HOME": "config",
    "XDG_STATE_HOME": "state",
}
SCREENSHOT_DIRECTORY = os.environ.get("HPCNB_SCREENSHOTS")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


class LabPage:
    """One browser page of JupyterLab, with its own directory on the server."""

    def __init__(self, page, server_url, token, directory):
        self.page = page
        self.server_url = server_url
        self.token = token
        self.directory = directory

    def open_file(self, name):
        workspace_url = f"{self.server_url}lab/workspaces/{secrets.token_hex(4)}"
        self.page.goto(f"{workspace_url}/tree/{self.directory.name}/{name}?token={self.token}")
        self.page.wait_for_selector(".cm-content", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")
        self.page.evaluate("jupyterapp.restored.then(() => jupyterapp.shell.collapseLeft())")

    def create_notebook(self, *cell_sources):
        """Write and open test.ipynb, and wait for its kernel."""
        cells = list(map(nbformat.v4.new_code_cell, cell_sources))
        notebook = nbformat.v4.new_notebook(cells=cells)
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.directory / "test.ipynb")
        self.open_file("test.ipynb")
        self.page.wait_for_function(
            "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel?.status === 'idle'"
        )

    def execute_command(self, name):
        self.page.evaluate("name => jupyterapp.commands.execute(name).then(() => null)", name)

    def get_cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def start_cells(self, *indexes):
        """Start the cells at `indexes`, without waiting for them."""
        for index in indexes:
            self.page.evaluate(
                """index => {
                    jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                    jupyterapp.commands.execute('notebook:run-cell');
                }""",
                index,
            )

    def stop_kernel(self):
        self.page.evaluate("window.jupyterapp?.serviceManager.sessions.shutdownAll()")

    def save_screenshots(self, locator, name):
        """Save one screenshot in each theme, if HPCNB_SCREENSHOTS names an output directory."""
        if SCREENSHOT_DIRECTORY:
            locator.screenshot(path=f"{SCREENSHOT_DIRECTORY}/{name}-light.png")
            self.set_theme("dark")
            locator.screenshot(path=f"{SCREENSHOT_DIRECTORY}/{name}-dark.png")
            self.set_theme("light")

    def set_theme(self, name):
        self.page.emulate_media(color_scheme=name)
        self.page.wait_for_selector(f"[data-jp-theme-name*={name.title()}]", state="attached")
        self.page.wait_for_selector("#jupyterlab-splash", state="detached")


@pytest.fixture(scope="session")
def lab_server(tmp_path_factory):
    """The URL, the token and the root directory of a JupyterLab server."""
    home, token = tmp_path_factory.mktemp("jupyter"), secrets.token_hex(16)
    root_directory, log_path = home / "root", home / "log"
    root_directory.mkdir()
    for plugin, values in LAB_SETTINGS.items():
        path = home / "settings" / f"{plugin.replace(':', '/')}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    environment = os.environ | {
        variable: str(home / name) for variable, name in SUBDIRECTORY_BY_VARIABLE.items()
    }
    options = [
        "--no-browser", "--ip=127.0.0.1", "--port=0", "--expose-app-in-browser",
        "--LabApp.extension_manager=readonly", "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.jpserver_extensions=jupyter_lsp=False",
    ]  # fmt: skip
    if os.geteuid() == 0:
        options.append("--allow-root")
    with log_path.open("w") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", "jupyterlab", *options],
            cwd=root_directory,
            env=environment | {"JUPYTER_TOKEN": token},
            stdout=log_file,
            stderr=log_file,
        )
    try:
        wait_until(lambda: "Use Control-C" in log_path.read_text() or process.poll(), 120)
        assert process.poll() is None, log_path.read_text()
        server_info = json.loads((home / "runtime" / f"jpserver-{process.pid}.json").read_text())
        yield server_info["url"], token, root_directory
    finally:
        process.terminate()
        process.wait(60)


@pytest.fixture(scope="module")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    require_dependency(path, "Chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE_FLAGS)


@pytest.fixture
def lab(chromium, lab_server):
    """A `LabPage`. Its experiments are cancelled after the test."""
    server_url, token, root_directory = lab_server
    directory = root_directory / secrets.token_hex(4)
    directory.mkdir()
    page = chromium.new_page(
        viewport={"width": 1300, "height": 1500},
        device_scale_factor=1.5 if SCREENSHOT_DIRECTORY else 1,
    )
    page.set_default_timeout(60_000)
    lab_page = LabPage(page, server_url, token, directory)
    yield lab_page
    for ledger_path in directory.glob("*/.hpcnb"):
        command = [sys.executable, "-m", "hpcnb", "cancel", ledger_path.parent]
        subprocess.run(command, capture_output=True)
    lab_page.stop_kernel()
    page.close()
