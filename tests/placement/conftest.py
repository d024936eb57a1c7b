import pytest

from graphfit.formats import read_model
from graphfit.pipeline import resolve_toggles
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder
from graphfit.targets.registry import default_registry


@pytest.fixture
def builder_of(tmp_path):
    def make(model, targets=None, pin_to_host=True, **shapes):
        layout = Layout(
            "test", read_model(model), targets or default_registry().select(None), shapes, pin_to_host
        )
        return Builder(layout, tmp_path, resolve_toggles(plugins=False))

    return make
