"""Removes what exporters leave for debugging."""

from graphfit.graph import walk
from graphfit.passes.registry import Pass
from graphfit.rewrite import Rewriter


def strip_annotations(rw: Rewriter) -> bool:
    """Drop the doc strings and metadata, such as stack traces, of all but the model and its interface."""
    main = rw.model.graph
    interface = {*main.inputs, *main.outputs}
    annotated: list = [*rw.nodes(), *rw.model.functions.values(), *walk.all_graphs(rw.model)[1:]]
    annotated += [value for node in rw.nodes() for value in node.outputs if value not in interface]
    annotated += [value for value in main.initializers.values() if value not in interface]
    annotated = [item for item in annotated if item.doc_string or item.metadata_props]
    for item in annotated:
        item.doc_string = None
        item.metadata_props.clear()
    return bool(annotated)


DEBUG_STRIPPER = Pass(
    "debug_stripper",
    "Strip doc strings and exporters' stack traces from inner nodes and values.",
    [strip_annotations],
    order=50,
    default=False,
    when="last",
)
