"""What a plan is compared with. All take and give numpy arrays, through pinned memory."""

import copy

import torch

from graphfit.engines import cpu
from graphfit.engines.ort import reference_session
from graphfit.formats import read_model
from graphfit.pipeline.toggles import resolve_toggles
from graphfit.placement.alternatives import Alternative
from graphfit.placement.layout import Layout
from graphfit.placement.merge import Builder, Settings
from graphfit.plan.executor import compile_stage, route_call
from graphfit.targets.registry import default_registry

# The fastest first.
DTYPES = {
    "float16": torch.float16,
    "bfloat16": torch.bfloat16,
    "tfloat32": torch.float32,
    "float32": torch.float32,
}


def _as_one_cuda_graph(work):
    """Recorded by hand, which spares some 300 microseconds a call over `mode="reduce-overhead"`."""
    for _ in range(3):
        work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        work()
    return lambda keeps_weights_alive=work: graph.replay()


def pytorch(network, module, precision, compiled=False):
    """With channels last, cuDNN's kernel search and fused attention. Compiled, it is one CUDA graph too."""
    dtype, [feed] = DTYPES[precision], network.feeds(1, 0)
    layout = torch.contiguous_format if precision == "float32" else torch.channels_last
    module = copy.deepcopy(module).to("cuda", dtype, memory_format=layout)
    staged = [torch.from_numpy(array).pin_memory() for array in feed.values()]
    tail = network.tail and reference_session(network.tail.SerializeToString(), threads=1, optimized=True)
    results = []

    def forward(*inputs):
        outputs = module(*(x.to(dtype, memory_format=layout) if x.ndim == 4 else x for x in inputs))
        return [y.float() for y in (outputs if isinstance(outputs, tuple) else [outputs])]

    @torch.inference_mode()
    def work():
        torch.backends.cudnn.benchmark = True
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = precision != "float32"
        outputs = forward(*(buffer.to("cuda", non_blocking=True) for buffer in staged))
        results[:] = results or [torch.empty(y.shape, pin_memory=True) for y in outputs]
        for buffer, y in zip(results, outputs, strict=True):
            buffer.copy_(y, non_blocking=True)

    if compiled:
        forward = torch.compile(forward, fullgraph=True, dynamic=False)
        work = _as_one_cuda_graph(work)

    def call(feed):
        for buffer, array in zip(staged, feed.values(), strict=True):
            buffer.copy_(torch.from_numpy(array))
        work()
        torch.cuda.current_stream().synchronize()
        arrays = [buffer.numpy().copy() for buffer in results]
        return tail.run(None, {f"output_{i}": array for i, array in enumerate(arrays)}) if tail else arrays

    return call


def first_fit(path, target, precision, folder, shapes):
    """The model as it is, with each piece that `target` takes on it. Also its share of the multiply-adds."""
    model, threads = read_model(path), cpu.usable_threads()
    layout = Layout("first-fit", model, default_registry().select([target]), shapes)
    placement = layout.spread(Alternative(target, precision))
    route = Builder(layout, folder, resolve_toggles()).route(placement, Settings(threads))
    compiled = [compile_stage(stage, folder, threads, len(route.stages) > 1) for stage in route.stages]
    names = ([value.name for value in side] for side in (model.graph.inputs, model.graph.outputs))
    taken = (
        piece for piece, each in zip(layout.pieces, placement.pieces, strict=True) if each.target == target
    )
    share = sum(layout.multiply_adds[position] for piece in taken for position in piece) / sum(
        layout.multiply_adds
    )
    return route_call(route, compiled, *names), share
