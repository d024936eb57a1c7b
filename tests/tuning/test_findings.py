import contextlib

from graphfit.measure.clock import Clock
from graphfit.measure.worker import Worker
from graphfit.tuning.findings import final_race, summarize
from graphfit.tuning.request import Options, Request
from graphfit.tuning.search import Search
from tests.models import perceptron


def test_the_last_race_holds_the_runner_up_though_its_files_are_gone(tmp_path):
    options = Options(cache=False, threads=1, time_limit=2, targets="ort:cpu")
    with contextlib.closing(Worker()) as worker:
        search = Search(Request(perceptron(), options), worker, tmp_path, Clock(600))
        search._baselines()
        referee = search.referee
        [runner_up] = referee.race([referee.best.candidate.with_settings(shapes=(("x", (None, 64)),))])
        assert referee.verify(runner_up)
        referee.tidy()
        timings = final_race(search)
    assert runner_up.candidate in timings
    summary = summarize(search, timings, 0, 0)
    assert {attempt.seconds for attempt in summary.attempts} == {each.seconds for each in timings.values()}
