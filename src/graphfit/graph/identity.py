"""Keys that are equal only for attributes that mean the same."""

from collections.abc import Hashable

import onnx_ir as ir

_Type = ir.AttributeType
_PLAIN = (_Type.INT, _Type.INTS, _Type.STRING, _Type.STRINGS)


def attributes_key(node: ir.Node) -> Hashable:
    attributes = node.attributes.data
    if not attributes:
        return ()
    return frozenset([(name, _value_key(attribute)) for name, attribute in attributes.items()])


def _value_key(attribute: ir.Attr) -> Hashable:
    value = attribute.value
    if value is None:
        return "reference", attribute.ref_attr_name
    if attribute.type in _PLAIN:
        return value
    if attribute.type in (_Type.FLOAT, _Type.FLOATS):
        return "float", repr(value)  # 0.0 equals -0.0, and NaN not even itself.
    if attribute.type is _Type.TENSOR and value.dtype != ir.DataType.STRING:
        return value.dtype, value.shape.numpy(), value.tobytes()
    return object()  # Equal to no other.
