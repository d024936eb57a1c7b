import json
from pathlib import Path

import pytest

import graphfit
from graphfit.cli import app
from tests.models import perceptron

FIRST_FORMAT = str(Path(__file__).parents[1] / "plan" / "format-1.plan")


def test_a_stored_summary_is_shown_again(tmp_path, capsys):
    graphfit.place(perceptron(), "GPU,CPU", verify=False).save(tmp_path)
    app(["report", str(tmp_path)], standalone_mode=False)
    assert "an estimated" in capsys.readouterr().out
    app(["report", str(tmp_path), "--json"], standalone_mode=False)
    result = json.loads(capsys.readouterr().out)
    assert result["page"] == str(tmp_path / "report.html") and result["summaries"][0]["stages"]


def test_a_plan_without_summary_or_page_says_so(capsys):
    app(["report", FIRST_FORMAT], standalone_mode=False)
    assert capsys.readouterr().out == "The plan holds no summary.\n"
    with pytest.raises(graphfit.InputError, match=r"report\.html is missing"):
        app(["report", FIRST_FORMAT, "--open"], standalone_mode=False)
