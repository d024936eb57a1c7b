"""Properties that hold on any model. Verification is off, so the rules themselves must be right."""

import functools
import math

import numpy as np
import pytest

from graphfit.formats import dialect_of, read_model
from graphfit.graph import dims, walk
from graphfit.graph.origin import origin
from graphfit.pipeline import optimize
from graphfit.rewrite.testing import assert_same_results
from tests.pipeline.random_graphs import RandomGraph

SEEDS = range(150)
graph_of = functools.cache(RandomGraph)


@pytest.mark.parametrize("seed", SEEDS)
def test_results_survive_and_the_passes_settle(seed):
    graph = graph_of(seed)
    original = read_model(graph.model())
    result = optimize(original, verify=False)
    assert result.report.rolled_back == []
    assert_same_results(original, result.model, graph.feeds)
    names = {node.name for node in walk.nested_nodes(original.graph)}
    assert all(set(origin(node)) <= names for node in walk.nested_nodes(result.model.graph))
    again = optimize(result.model, verify=False).report
    assert {record.name: record.applied for record in again.passes if record.applied} == {}


@pytest.mark.parametrize("seed", SEEDS)
def test_inferred_facts_hold_at_run_time(seed):
    graph = graph_of(seed)
    model = read_model(graph.model())
    facts = dialect_of(model).infer_shapes(model)
    for run, feed in enumerate(graph.feeds):
        symbols = {"B": feed["x"].shape[0], "L": feed["x"].shape[1]}
        for value in (value for node in model.graph for value in node.outputs):
            fact, actual = facts[value], graph.values[value.name][run]
            assert fact.dtype is None or fact.dtype.numpy() == actual.dtype
            if fact.shape is not None:
                assert_sizes(fact.shape, actual.shape, symbols)
            if fact.constant is not None:
                np.testing.assert_array_equal(fact.constant, actual, strict=True)
            elif fact.data is not None:
                assert_sizes(fact.data.ravel().tolist(), actual.ravel().tolist(), symbols)


def assert_sizes(claimed, actual, symbols):
    """A symbol takes the size that it first stands for, and must then keep it."""
    for dim, size in zip(claimed, actual, strict=True):
        if not isinstance(dim, dims.Sym):
            assert dim is None or dim == size
            continue
        if dim == dims.symbol(str(dim)):
            symbols.setdefault(str(dim), size)
        if all(name in symbols for factors in dim.terms for name in factors):
            assert sum(w * math.prod(map(symbols.get, factors)) for factors, w in dim.terms.items()) == size
