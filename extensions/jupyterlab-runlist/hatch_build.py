"""Bundles the extension while its wheel is built."""

import shutil
import subprocess

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from jupyter_builder.federated_extensions import build_labextension


class BundleBuildHook(BuildHookInterface):
    def initialize(self, version, build_data):
        if not (npm_path := shutil.which("npm")):
            raise SystemExit("building jupyterlab-runlist requires Node.js 26 or newer, with npm")
        subprocess.run([npm_path, "ci", "--ignore-scripts"], cwd=self.root, check=True)
        build_labextension(self.root)
