"""One node as a model, to ask a runtime whether it knows the op."""

import onnx_ir as ir

_MAX_CONSTANT_ELEMENTS = 4096  # Larger ones are weights, whose values do not decide that.


def single_node_model(node: ir.Node) -> bytes | None:
    """None where the node's input types are not known, so that the question cannot be put."""
    assert node.graph is not None
    inputs: list[ir.Value | None] = []
    for index, value in enumerate(node.inputs):
        if value is not None and value.dtype is None:
            return None
        tensor = value.const_value if value else None
        tensor = tensor if tensor is not None and tensor.size <= _MAX_CONSTANT_ELEMENTS else None
        constant = None if tensor is None else ir.Tensor(tensor.numpy())
        inputs.append(
            value and ir.Value(name=f"i{index}", type=value.type, shape=value.shape, const_value=constant)
        )
    outputs = [
        ir.Value(name=old.name and f"o{index}", type=old.type) for index, old in enumerate(node.outputs)
    ]
    alone = ir.Node(node.domain, node.op_type, inputs, node.attributes.values(), outputs=outputs)
    graph = ir.Graph(
        [value for value in inputs if value and value.const_value is None],
        [value for value in outputs if value.name],
        nodes=[alone],
        initializers=[value for value in inputs if value and value.const_value is not None],
        opset_imports=dict(node.graph.opset_imports) or {"": 17},
        name="node",
    )
    return ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
