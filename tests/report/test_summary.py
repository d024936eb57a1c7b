import io

import pytest
from rich.console import Console

from graphfit.measure.budget import Verdict
from graphfit.plan.schema import Budget
from graphfit.report.summary import Attempt, Baseline, Part, Summary, headline, spell_time
from graphfit.report.terminal import print_summary

NAME = "[red]x[/]<b>\x1b[2J"
SUMMARY = Summary(
    model=NAME,
    cpu="Some CPU",
    threads=1,
    objective="latency",
    budget=Budget("relative-l2", 0.02),
    exact=False,
    seconds=0.001,
    interval=(0.0009, 0.0011),
    verdict=Verdict("y", 0.01, 0.015, 0.02, 0, 24),
    baselines=[
        Baseline("ort:cpu", 0.004, 0, True),
        Baseline("float32", 0.002, 0, True),
        Baseline("bfloat16", 0.0005, 0.5),
        Baseline("other", failure=NAME),
    ],
    parts=[Part("ort:cpu", "float32", NAME, "last", 5, 3, 2)],
    int8_share=0.5,
    attempts=[Attempt("int8", 0.001, 0.01, NAME)],
    estimated_curve=[(0.01, 0.001)],
    notes=[NAME],
    size=1000,
    search_seconds=3,
)


def test_the_gain_is_over_the_best_baseline_within_the_budget():
    assert "(4.00x); 2.00x the best single engine" in headline(SUMMARY)


def test_names_stay_text_in_a_terminal():
    print_summary(Console(file=(text := io.StringIO()), width=200), SUMMARY)
    assert text.getvalue().count("[red]x[/]<b>\\x1b[2J") == 4 and "\x1b" not in text.getvalue()
    assert "int8 in 2 of 3 layers" in text.getvalue()


@pytest.mark.parametrize(("seconds", "text"), [(0.9999, "1.00 s"), (0.5, "500 ms"), (8e-6, "0.008 ms")])
def test_times_are_plain_numbers(seconds, text):
    assert spell_time(seconds) == text
