from graphfit.pipeline import optimize
from graphfit.rewrite.testing import parse


def test_inner_annotations_go_only_on_request_and_the_interface_keeps_its_own():
    model = parse("g (float x) => (float y) { a = Exp(x)  y = Sin(a) }")
    model.doc_string = model.graph.outputs[0].doc_string = model.graph[0].doc_string = "words"
    model.graph[1].metadata_props["stack_trace"] = "File ..."
    assert optimize(model).model.graph[1].metadata_props
    stripped = optimize(model, enable="debug_stripper").model
    assert not any(node.doc_string or node.metadata_props for node in stripped.graph)
    assert stripped.doc_string == stripped.graph.outputs[0].doc_string == "words"
