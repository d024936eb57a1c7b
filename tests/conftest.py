import os

import pytest

import graphfit.engines  # noqa: F401  Turns the engines' telemetry off before any test imports one.


@pytest.fixture(autouse=True, scope="session")
def private_cache(tmp_path_factory):
    """Tests neither read nor fill the developer's cache of measurements."""
    os.environ["GRAPHFIT_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
