import contextlib
from pathlib import Path

import msgspec
import pytest

from graphfit import Plan
from graphfit.formats import kind_of
from graphfit.measure.clock import Clock
from graphfit.measure.worker import Worker
from graphfit.placement.alternatives import Alternative, Cost, Costs, PieceOption
from graphfit.report.page import write_page
from graphfit.targets.openvino import OpenVinoCpu
from graphfit.tuning.findings import summarize
from graphfit.tuning.insights import details_of, profile
from graphfit.tuning.request import Options, Request
from graphfit.tuning.search import Search
from tests.models import perceptron

ORT, OPENVINO = Alternative("ort:cpu", "float32"), Alternative("openvino:cpu", "float32")


class WithoutTanh(OpenVinoCpu):
    def refusal(self, node, precision):
        return "no Tanh here" if kind_of(node) == "Tanh" else super().refusal(node, precision)


@pytest.fixture(scope="module")
def search(tmp_path_factory):
    """Its incumbent runs on OpenVINO, but for the Tanh."""
    model = perceptron()
    for node in model.graph.node:
        node.name = f"{node.op_type} {node.output[0]}"
    options = Options(cache=False, threads=1, time_limit=10, targets=["ort:cpu", WithoutTanh()])
    with contextlib.closing(Worker()) as worker:
        search = Search(Request(model, options), worker, tmp_path_factory.mktemp("search"), Clock(600))
        search._baselines()
        assert search.referee.verify(search.baselines[1])
        search.referee.incumbent = search.baselines[1]
        yield search


def test_each_boundary_names_its_cause(search, tmp_path):
    details = details_of(search, profile(search))
    assert [(each.stage, each.node) for each in details.boundaries] == [(2, "Tanh e"), (3, "Tanh e")]
    assert [(each.by, each.reason, each.nodes) for each in details.refusals] == [
        (OPENVINO.target, "no Tanh here", 1)
    ]
    assert [node.kind for node in details.nodes[3:6]] == [str(OPENVINO), str(ORT), str(OPENVINO)]
    assert "multiply-adds" in details_of(search, []).basis

    manifest = Plan.open(Path(__file__).parents[1] / "plan" / "format-1.plan").manifest
    manifest.variants[0].measured.update(msgspec.to_builtins(summarize(search, {}, 0, 0)))
    write_page(tmp_path, manifest, details)
    assert (tmp_path / "report.html").read_text("utf-8").count(
        "openvino:cpu does not take it: no Tanh here"
    ) == 2


def test_the_alternatives_of_a_piece_say_why_they_lost(search):
    rivals = {OPENVINO: Cost(2), ORT: Cost(3), Alternative("openvino:cpu", "bfloat16"): Cost(1, 0.01)}
    costs = Costs([PieceOption(0, *each) for each in rivals.items()], [], [])
    search.studied = search.referee.best.candidate.builder, costs
    outcomes = [(each.outcome, each.time, each.error) for each in details_of(search, []).rivals]
    assert outcomes == [("chosen", 1, 0), ("faster, but it adds error", 0.5, 0.1), ("slower", 1.5, 0)]
