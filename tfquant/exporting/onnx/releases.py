"""The oldest onnxruntime in which a file is right. An older one refuses it, or was not tried."""

import onnx_ir as ir

from tfquant.exporting.onnx.edits import DQ, Q

_BY_OPSET = {21: (1, 18), 22: (1, 21), 23: (1, 23)}
_OLDEST_TRIED = (1, 17)
# Their attributes have changed meaning between releases.
_OWN_OPERATORS_TRIED = (1, 32)
_PACKED = (ir.DataType.INT4, ir.DataType.UINT4)


def oldest_release(model: ir.Model) -> str:
    """As a version of the package."""
    needed = [_BY_OPSET.get(model.opset_imports[""], _OLDEST_TRIED)]
    for node in model.graph.all_nodes():
        reads_packed = any(x and x.const_value is not None and x.const_value.dtype in _PACKED for x in node.inputs)
        if node.domain == "com.microsoft":
            needed.append(_OWN_OPERATORS_TRIED)
        elif node.op_type == "Cast" and reads_packed:
            needed.append((1, 23))
        elif reads_packed or (node.op_type in (Q, DQ) and node.attributes.get_int("block_size")):
            needed.append((1, 20))
    return "{}.{}.0".format(*max(needed))
