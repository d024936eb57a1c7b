import pytest

from graphfit.passes.forms import FORMS
from graphfit.pipeline import resolve_toggles, run_hooks
from graphfit.rewrite.testing import op_types, parse


@pytest.mark.parametrize("form", FORMS, ids=lambda form: form.name)
def test_a_form_that_matches_nothing_changes_nothing(form):
    model = parse("g (float[N] x) => (float[N] y) { a = Identity(x) y = Relu(a) }")
    assert op_types(run_hooks(model, form.hooks)) == ["Identity", "Relu"]


def test_forms_are_tried_unless_disabled():
    assert resolve_toggles().is_on("implementation_selector")
    assert not resolve_toggles(disable=["implementation_selector"]).is_on("implementation_selector")
