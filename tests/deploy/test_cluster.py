import contextlib
import importlib.util
import logging
import socket

import numpy as np
import pytest
from numpy.testing import assert_allclose

import graphfit
from benchmarks.local_cluster import local_cluster
from graphfit.formats import dialect_of
from graphfit.graph.layers import sites_of
from graphfit.measure.clock import Clock
from graphfit.measure.worker import Worker
from graphfit.plan.schema import Route
from graphfit.tuning.crew import Crew
from graphfit.tuning.request import Options, Request
from graphfit.tuning.search import Search
from tests.models import error_against, perceptron, samples
from tests.plan.plans import stage_of

pytestmark = pytest.mark.skipif(importlib.util.find_spec("ray") is None, reason="Ray is an extra")
FEEDS = samples(64, 4, 64)
OPTIONS = {"samples": FEEDS, "max_error": 0.05, "targets": "ort:cpu", "time_limit": 1}


@pytest.fixture(scope="module")
def cluster():
    """A capped head, and two nodes of another kind."""
    with local_cluster() as (cluster, add_node):
        add_node("SSE41"), add_node(), add_node()
        yield cluster


def test_an_address_with_no_cluster_is_refused_at_once(cluster):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{unheard.getsockname()[1]}", "local"):
            with pytest.raises(graphfit.InputError, match="Cannot join a Ray cluster"):
                graphfit.tune(perceptron(), ray=address, **OPTIONS)


def test_shared_work_gives_what_one_node_would_also_once_the_helper_is_lost(cluster, tmp_path):
    import ray

    from graphfit.deploy.cluster.crew import RayCrew
    from graphfit.deploy.cluster.job import Job, Node

    request = Request(perceptron(), options := Options(**OPTIONS))
    model, node = request.model, Node(next(iter(cluster.worker_nodes)).node_id, "", 1, 0)
    dialect_of(model).infer_shapes(model)
    arguments = model, sites_of(dialect_of(model).layers(model)), request.samples, True, 0, Clock()
    other = perceptron()
    other.graph.node[4].op_type = "Identity"
    with ray.init(cluster.address), contextlib.closing(Worker()) as worker:
        crew = RayCrew(Job(perceptron(), options, request), [node])
        lab, route = Search(request, worker, tmp_path, Clock()).lab, Route([stage_of(tmp_path, other)])
        alone, errors = (
            Crew().calibrate(*arguments),
            dict(Crew().errors(lab, request.judge, route, range(64))),
        )
        for is_lost in (False, True):
            ray.wait(list(crew.latest.values()))
            if is_lost:
                ray.kill(next(iter(crew.latest)))
            shared = crew.calibrate(*arguments)
            assert shared.samples == 64
            for key, ranges in alone.ranges.items():
                assert_allclose(shared.ranges[key].high, ranges.high)
            for layer, moments in alone.moments.items():
                for got, wanted in zip(
                    shared.moments[layer].mean_and_covariance(), moments.mean_and_covariance(), strict=True
                ):
                    assert_allclose(got, wanted, atol=1e-4)
            found = {}
            for sample, each in crew.errors(lab, request.judge, route, range(64)):
                found[sample] = each
                ray.wait(list(crew.latest.values()))  # Or this node would be done before the helper starts.
            assert_allclose([found[sample] for sample in errors], np.array([*errors.values()]), rtol=1e-4)
            assert crew.taken == {"calibration samples": 32, "error checks": 32}


def test_each_kind_gets_a_variant_though_a_node_is_killed(cluster, caplog, monkeypatch):
    from graphfit.deploy.cluster.driver import _Fleet

    start, killed = _Fleet._start, []

    def start_and_kill(fleet, kind):
        start(fleet, kind)
        if kind.machine.instruction_cap is None and not killed:
            killed.extend(node for node in cluster.worker_nodes if node.node_id == kind.tried[0].id)
            cluster.remove_node(killed[0], allow_graceful=False)

    monkeypatch.setattr(_Fleet, "_start", start_and_kill)
    caplog.set_level(logging.INFO, "graphfit")
    plan = graphfit.tune(perceptron(), ray=cluster.address, **OPTIONS)
    assert caplog.text.count("Tuning for") > 2
    chosen = []
    for cap in ("ALL", "SSE41"):
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", cap)
        chosen.append((session := graphfit.load(plan, strict=True)).variant.machines[0].instruction_cap)
        assert error_against(perceptron(), session, samples(8, 4, 64, seed=1)) <= 0.05
    assert chosen == [None, "SSE41"]
