"""The page of real plans, in Chromium."""

import math
import re
import shutil

import msgspec
import onnx
import onnx_ir as ir
import pytest
from playwright.sync_api import expect

import graphfit
from benchmarks.placement.scaling import random_model
from benchmarks.report import chromium
from graphfit.report.details import Step, graph_of, stored_in
from graphfit.report.page import write_page
from tests.models import perceptron, samples
from tests.placing.devices import CPU, device

TAG = '</script><img src=x onerror="document.title=1">[red]'
NAMES = ["/net/first/MatMul", "/net/first/Add", "/net/first/Relu", TAG, "tanh\x1b[2J\u202e", "/head/MatMul"]


def named_model(width=64):
    model = perceptron(width)
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name
    return model


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """The size limit puts the two large layers into int8 on any CPU."""
    folder = tmp_path_factory.mktemp("tuned")
    onnx.save(named_model(256), model := folder / '<b>".onnx')
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("graphfit.tuning.search.TIMING_SECONDS", 0.0)
        plan = graphfit.tune(
            model, samples=samples(32, 8, 256), max_error=0.1, max_size=0.6, targets="ort:cpu", threads=1
        )
    plan.save(folder / "my.plan")
    return folder / "my.plan"


@pytest.fixture(scope="module")
def placed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("placed")
    graphfit.place(named_model(), [CPU, device("npu", '"*" = true; Tanh = false', "op = 0.01")]).save(folder)
    return folder


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs chromium")
    with chromium() as launched:
        yield launched


@pytest.fixture
def visit(browser):
    """Each visit must go without an error, and ask for nothing but the page."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.endswith("report.html") or problems.append(request.url))

    def go(folder, has_graph=True):
        page.goto((folder / "report.html").as_uri())
        if has_graph:
            page.wait_for_selector(".box")
        return page

    yield go
    page.close()
    assert problems == []


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def details_in(folder):
    [details] = stored_in((folder / "report.html").read_text("utf-8")).values()
    return details


def test_a_tuned_plan_is_explained_under_the_user_s_names(visit, tuned):
    page = visit(tuned)
    expect(page.locator("h1")).to_contain_text('<b>".onnx: ')
    assert page.locator(".mark.plan").count() == page.locator(".mark.baseline").count() == 1
    expect(page.locator("#time-1")).to_contain_text("measured by the engine's profiler")
    assert {NAMES[0], TAG} <= set(page.locator("#accuracy-1 a").all_inner_texts())
    assert {"chosen", "too large"} <= {text.strip() for text in page.locator(".outcome").all_text_contents()}
    expect(page.locator("#passes-1")).to_contain_text("from 6 to")
    page.locator("#accuracy-1 a", has_text=NAMES[0]).click()
    expect(page.locator(".inspector")).to_contain_text(re.compile(r"ort:cpu (dynamic )?int8, in stage 1"))
    assert 0.5 < sum(node.share for node in details_in(tuned).nodes) < 1.0001


def test_its_code_runs_the_plan(visit, tuned, monkeypatch):
    monkeypatch.chdir(tuned.parent)
    exec(visit(tuned).locator("pre").first.inner_text(), names := {})
    assert names["outputs"][0].shape == (8, 10)


@pytest.mark.parametrize("plan", ["tuned", "placed"])
def test_names_stay_text(visit, plan, request):
    page = visit(request.getfixturevalue(plan))
    for query, shown in (("onerror", TAG), ("tanh", r"tanh\x1b[2J\u202e")):
        page.fill("input", query)
        press(page, "Enter")
        expect(page.locator(".inspector h3")).to_have_text(shown)
    assert page.locator("img, h1 b").count() == 0 and page.title().endswith("graphfit")
    assert not {"\x1b", "\u202e"} & set(page.content())


def test_stages_have_their_colours_and_boundaries_their_reasons(visit, placed):
    page = visit(placed)
    strips = page.locator(".mix i").evaluate_all("all => all.map((i) => getComputedStyle(i).backgroundColor)")
    assert len(strips) == 3 and strips[0] == strips[2] != strips[1]
    expect(page.locator("#decisions-1")).to_contain_text(re.compile("npu: .*Tanh"))
    page.get_by_text("Stage 2", exact=True).click()
    page.locator(".op").click()
    expect(page.locator(".inspector")).to_contain_text(re.compile("Not taken by.*npu: .*Tanh"))


def test_the_keyboard_reaches_every_node(visit, placed):
    page, seen = visit(placed), []
    page.get_by_role("button", name="Reset").focus()
    press(page, "Tab Home")
    while "y" not in seen:
        seen.append(page.locator(".inspector h3").inner_text())
        press(page, "ArrowRight ArrowDown")
    assert [name for name in seen if "Stage" in name] == ["Stage 1", "Stage 2", "Stage 3"]
    assert {"x", TAG, NAMES[2], NAMES[-1]} < set(seen)
    press(page, "ArrowUp ArrowLeft ArrowLeft")
    expect(page.get_by_role("treeitem", selected=True)).to_have_attribute("aria-expanded", "false")
    press(page, "/ h e a d Enter")
    expect(page.locator(".inspector h3")).to_have_text(NAMES[-1])


def test_the_keyboard_reaches_the_chart_s_marks(visit, tuned):
    page = visit(tuned)
    page.locator(".mark.plan").focus()
    expect(page.locator("figcaption")).to_contain_text("This plan")
    press(page, "ArrowLeft")
    expect(page.locator("figcaption")).to_contain_text("ort:cpu float32")


def test_dark_mode_follows_the_system_until_it_is_switched(visit, placed):
    def brightness():
        return int(re.search(r"\d+", page.evaluate("getComputedStyle(document.body).backgroundColor"))[0])

    page = visit(placed)
    assert brightness() > 200
    page.emulate_media(color_scheme="dark")
    assert brightness() < 50
    page.click("#theme")
    assert brightness() > 200


def test_of_10_000_nodes_only_those_on_the_way_are_drawn(visit, placed, tmp_path):
    graph = ir.from_proto(random_model(10_000)).graph
    steps = [Step(n.name, n, [n], "cpu float32", 1 + i // 4000, 1e-4, {}) for i, n in enumerate(graph)]
    nodes, outline = graph_of(graph, steps)
    details = msgspec.structs.replace(details_in(placed), nodes=nodes, outline=outline)
    write_page(tmp_path, graphfit.Plan.open(placed).manifest, details)
    page = visit(tmp_path)
    page.fill("input", "n999")
    expect(page.locator(".count")).to_have_text("11 nodes found")
    press(page, "Enter Enter Enter")
    expect(page.locator(".inspector h3")).to_have_text("n9991")
    assert page.locator(".box").count() < 100


def test_one_page_holds_the_variants_of_several_plans(visit, tuned, placed, tmp_path):
    first, second = (graphfit.Plan.open(folder).manifest for folder in (tuned, placed))
    both = msgspec.structs.replace(
        first, variants=first.variants + second.variants, files=first.files | second.files
    )
    write_page(tmp_path, both, earlier=[tuned, placed])
    page = visit(tmp_path)
    page.select_option("#machine", index=1)
    expect(page.locator("h1:visible")).to_contain_text("an estimated")
    expect(page.get_by_text("Stage 3", exact=True)).to_be_visible()


def test_the_graph_gives_way_to_a_size_limit(visit, tuned, tmp_path):
    write_page(tmp_path, graphfit.Plan.open(tuned).manifest, details_in(tuned), max_bytes=0)
    assert (tmp_path / "report.html").stat().st_size < 30_000
    expect(visit(tmp_path, has_graph=False).locator(".mark.plan")).to_be_visible()


@pytest.mark.parametrize("damage", [lambda text: text[:-9], lambda text: text[4:], lambda _: "AAAA"])
def test_damaged_details_are_left_out(tuned, damage):
    page = (tuned / "report.html").read_text("utf-8")
    assert stored_in(re.sub(r"H4sI[\w+/=]+", lambda found: damage(found[0]), page)) == {}


@pytest.mark.parametrize("figure", [-1.0, 0.0, 1e-7, 1e300])
@pytest.mark.parametrize("field", ["seconds", "limit"])
def test_odd_figures_give_a_page(tuned, tmp_path, field, figure):
    manifest = graphfit.Plan.open(tuned).manifest
    measured = manifest.variants[0].measured
    (measured if field in measured else measured["verdict"])[field] = figure
    measured["baselines"][0]["error"] = math.inf
    write_page(tmp_path, manifest)
    assert not re.search(r'"(nan|inf)|\((nan|inf)', (tmp_path / "report.html").read_text("utf-8"))
