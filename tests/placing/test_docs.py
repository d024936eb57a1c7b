import re
from pathlib import Path

import onnx
import pytest

from graphfit.passes.device import REWRITES
from graphfit.placing.filters import read_filters
from graphfit.targets.described import schema
from tests.models import convnet

DOCS = Path(__file__).parents[2] / "docs"
PLACEMENT, TARGETS = ((DOCS / name).read_text("utf-8") for name in ("placement.md", "targets.md"))


def blocks(language, page):
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


@pytest.mark.parametrize("page", [PLACEMENT, TARGETS], ids=["placement", "targets"])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(convnet(), "model.onnx")
    Path("npu.toml").write_text(blocks("toml", TARGETS)[0])
    Path("filters.toml").write_text(blocks("toml", PLACEMENT)[0])
    exec(blocks("python", page)[0], names := {})
    assert names["plan"].summary.stages
    assert len(read_filters("filters.toml")) == 2


def test_every_rewrite_and_key_is_documented():
    assert [name for name in REWRITES if f"`{name}`" not in PLACEMENT] == []
    keys = (key for table in (schema.Entry, schema.Pricing, schema.Rates) for key in table.__struct_fields__)
    assert [key for key in keys if f"`{key}`" not in TARGETS] == []
