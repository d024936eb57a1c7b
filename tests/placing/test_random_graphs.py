"""Properties that hold on any model. Verification is off, so the rewrites themselves must be right."""

import pytest

import graphfit
from benchmarks.placement.legality import illegal_ops
from tests.models import error_against
from tests.pipeline.random_graphs import RandomGraph
from tests.placing.devices import CPU, device

LACKS = "Clip Div Gather Gemm Neg Relu Sigmoid Softmax Split Squeeze Sub Transpose Unsqueeze"
PICKY = device(
    "picky",
    '"*" = true; Concat.min_rank = 4; Slice.min_rank = 4; Conv.needs_bias = true; BatchMatMul = false;'
    + ";".join(f"{name} = false" for name in LACKS.split()),
    "op = 1; launch = 1; transfer = 1",
)


@pytest.mark.parametrize("seed", range(60))
def test_a_placed_graph_is_legal_and_keeps_its_results(seed):
    graph = RandomGraph(seed)
    model, feed = graph.model(), graph.feeds[0]
    shapes = {name: array.shape for name, array in feed.items()} if seed % 2 else {}
    plan = graphfit.place(model, [PICKY, CPU], shapes=shapes, verify=False)
    assert illegal_ops(plan, {"picky": PICKY, "cpu": CPU}) == []
    assert error_against(model, graphfit.load(plan), [feed]) < 1e-4
