"""Plans built by hand, so that a test decides which engine runs what."""

import msgspec
import onnx
import onnx_ir as ir

import graphfit
from graphfit.graph.ports import ports
from graphfit.plan.folder import MANIFEST, Plan, describe_file, encode_manifest
from graphfit.plan.machine import this_machine
from graphfit.plan.schema import Budget, Manifest, Route, Stage, Variant
from tests.models import model_of

ENGINES = ["ort:cpu", "openvino:cpu"]
EXACT = Budget("relative-l2", 1e-4)


def scaling(factor, source="x", result="y"):
    return model_of(
        f"g (float[N,2] {source}) => (float[N,2] {result}) <float k = {{{factor}}}> "
        f"{{ {result} = Mul({source}, k) }}"
    )


def stage_of(folder, model, target="ort:cpu", **fields):
    folder.mkdir(exist_ok=True)
    file = f"stage-{len(list(folder.glob('*.onnx')))}.onnx"
    onnx.save(model, folder / file)
    inputs, outputs = ([value.name for value in side] for side in (model.graph.input, model.graph.output))
    return Stage(target, file=file, **{"inputs": inputs, "outputs": outputs, **fields})


def write_plan(folder, model, *variants, budget=EXACT, **fields):
    """`model` gives the inputs and outputs."""
    graph = ir.from_proto(model).graph
    files = {path.name: describe_file(path) for path in sorted(folder.glob("*.onnx"))}
    sides = ports(graph.inputs), ports(graph.outputs)
    manifest = Manifest(
        1, "graphfit 0.1.0", "tiny.onnx", "0" * 64, *sides, budget, [*variants], files, **fields
    )
    (folder / MANIFEST).write_bytes(encode_manifest(manifest))
    return Plan.open(folder)


def exact_plan(folder, model, *routes, **fields):
    return write_plan(folder, model, Variant([*routes], exact=True), **fields)


def one_stage_plan(folder, model, target="ort:cpu", **fields):
    return exact_plan(folder, model, Route([stage_of(folder, model, target)]), **fields)


def plan_for(folder, factor, *, fallback=3, exact=False, target="ort:cpu", budget=EXACT, **changes):
    """For a machine that differs from this one by `changes`. Each variant scales by a factor of its own."""
    machine = msgspec.structs.replace(this_machine(["ort"]), **changes)
    variants = [Variant([Route([stage_of(folder, scaling(factor), target)])], [machine], exact)]
    variants += [Variant([Route([stage_of(folder, scaling(fallback))])], exact=True)] if fallback else []
    return write_plan(folder, scaling(1), *variants, budget=budget)


def factor_of(plan, **options):
    return graphfit.load(plan, **options).run(None, {"x": [[1, 1]]})[0].item(0)
