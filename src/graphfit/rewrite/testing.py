"""Assertions for the tests of rules and passes, graphfit's own and those of plugins."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from graphfit.engines.contract import Feed
from graphfit.formats import dialect_of, read_model
from graphfit.graph import walk
from graphfit.graph.inputs import runnable_feeds
from graphfit.rewrite.rewriter import Rewriter
from graphfit.rewrite.rule import Step

Source = str | bytes | onnx.ModelProto | ir.Model


def parse(source: Source, opset: int = 18, **weights: np.ndarray) -> ir.Model:
    """A model from ONNX text, with or without its header. `weights` become initializers."""
    if isinstance(source, str):
        header = "" if source.lstrip().startswith("<") else f'<ir_version: 10, opset_import: ["": {opset}]>'
        source = onnx.parser.parse_model(header + source)
        source.graph.initializer.extend(onnx.numpy_helper.from_array(a, name) for name, a in weights.items())
    return read_model(source)


def assert_rewrites(
    steps: Any,
    before: Source,
    after: Source | Sequence[str],
    *,
    opset: int = 18,
    options: Any = None,
    feeds: Sequence[Feed] = (),
    tolerance: float = 1e-5,
) -> ir.Model:
    """`steps` (a rule, a function, a list of them or a pass) turn `before` into `after`. Gives the result.

    `after` is a model, compared up to names and the order of nodes, or the list of op types. The result
    must be valid, give the outputs of `before`, and stay as it is when rewritten again.
    """
    original = parse(before, opset)
    rw = _rewritten(steps, original, options)
    result = rw.finish()
    assert rw.applied, f"nothing was rewritten; declined: {list(rw.declines())}"
    if isinstance(after, Source):
        expected = parse(after, opset)
        _validate(expected)
        same = len(result.graph) == len(expected.graph) and _same_graph(result.graph, expected.graph, {})
        assert same, f"the result is\n{_text(result)}"
    else:
        assert op_types(result) == list(after), f"the result is\n{_text(result)}"
    _validate(original)
    _validate(result)
    assert_same_results(original, result, feeds, tolerance)
    assert not _rewritten(steps, result, options).applied, "a second application changed the result"
    return result


def assert_declines(
    steps: Any, source: Source, because: str | None, *, opset: int = 18, options: Any = None
) -> None:
    """`steps` leave the model as it is, for a reason that contains `because`; silently if that is None."""
    model = parse(source, opset)
    _validate(model)
    rw = _rewritten(steps, model, options)
    assert not rw.applied, f"the model became\n{_text(rw.finish())}"
    reasons = [reason for _, _, reason in rw.declines()]
    assert not reasons if because is None else any(because in reason for reason in reasons), reasons


def assert_same_results(
    original: ir.Model, result: ir.Model, feeds: Sequence[Feed] = (), tolerance: float = 1e-5
) -> None:
    """Both models give the same outputs on `feeds`, or else on generated inputs."""
    run_original, run_result = (dialect_of(model).runner(model) for model in (original, result))
    assert [value.name for value in result.graph.outputs] == [value.name for value in original.graph.outputs]
    cases = [(feed, run_original(feed)) for feed in feeds] or runnable_feeds(original, run_original)
    for feed, expected in cases:
        for want, got in zip(expected, run_result(feed), strict=True):
            if isinstance(want, np.ndarray) and want.dtype.kind == "f":
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance * scale, strict=True)
            else:
                np.testing.assert_equal(got, want, strict=True)


def op_types(model: ir.Model) -> list[str]:
    """The op of each node in order, each followed by those of its subgraphs."""
    return [node.op_type for node in walk.nested_nodes(model.graph)]


def _rewritten(steps: Any, model: ir.Model, options: Any) -> Rewriter:
    if hasattr(steps, "steps"):
        steps, options = steps.steps, options or (steps.options and steps.options())
    listed: Sequence[Step] = steps if isinstance(steps, Sequence) else [steps]
    rw = Rewriter(read_model(model))
    while rw.run("test", listed, options) and len(listed) > 1:
        pass
    return rw


def _text(model: ir.Model) -> str:
    return ir.to_onnx_text(model) if dialect_of(model).name == "onnx" else str(model.graph)


def _validate(model: ir.Model) -> None:
    dialect = dialect_of(model)
    check = (
        functools.partial(onnx.checker.check_model, full_check=True) if dialect.name == "onnx" else read_model
    )
    check(dialect.serialize(model))


def _same_graph(a: ir.Graph, b: ir.Graph, pairs: dict[ir.Value, ir.Value]) -> bool:
    pairs.update(zip(a.inputs, b.inputs, strict=False))
    return _same_values(a.outputs, b.outputs, pairs)


def _same_values(a: Sequence[Any], b: Sequence[Any], pairs: dict[ir.Value, ir.Value]) -> bool:
    return len(a) == len(b) and all(_same_value(x, y, pairs) for x, y in zip(a, b, strict=True))


def _same_value(a: ir.Value | None, b: ir.Value | None, pairs: dict[ir.Value, ir.Value]) -> bool:
    if a is None or b is None or a in pairs:
        return (a if a is None else pairs.get(a)) is b
    x, y = a.producer(), b.producer()
    if x is None or y is None:
        return x is y and _same_item(a.const_value, b.const_value, pairs)
    pairs[a] = b
    return (
        (x.op_identifier(), a.index(), x.attributes.keys())
        == (y.op_identifier(), b.index(), y.attributes.keys())
        and _same_values(x.inputs, y.inputs, pairs)
        and all(
            _same_item(item.value, y.attributes[name].value, pairs) for name, item in x.attributes.items()
        )
    )


def _same_item(a: Any, b: Any, pairs: dict[ir.Value, ir.Value]) -> bool:
    if isinstance(a, ir.Graph):
        return len(a) == len(b) and _same_graph(a, b, pairs)
    if not hasattr(a, "numpy") or not hasattr(b, "numpy"):
        return bool(np.isclose(a, b)) if isinstance(a, float) else a == b
    if a.dtype != b.dtype or a.shape != b.shape:
        return False
    if a.dtype.is_floating_point():
        return np.allclose(a.numpy(), b.numpy(), rtol=1e-5, atol=0, equal_nan=True)
    return np.array_equal(a.numpy(), b.numpy())
