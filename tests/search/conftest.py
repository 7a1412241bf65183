import importlib.util

import pytest

from support import require_dependency


@pytest.fixture(autouse=True)
def require_optuna():
    require_dependency(importlib.util.find_spec("optuna"), "the `search` extra")
