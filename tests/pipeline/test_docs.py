import re
from pathlib import Path

import pytest

from graphfit.formats import write_model
from graphfit.passes import registry
from graphfit.rewrite.testing import parse

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["optimize.md", "extending.md"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_registered", [])
    write_model(parse("g (float x) => (float y) { y = Neg(x) }"), "model.onnx")
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
