"""An encoder-decoder as two files. The encoder's ends in what the decoder's cross-attention multiplies by."""

from collections.abc import Collection

import onnx_ir as ir

from tfquant.exporting.onnx.edits import array, sizes


def split_encoder(model: ir.Model, encoder_inputs: Collection[str]) -> ir.Model | None:
    """Takes out of the model what only these inputs and weights decide, and returns it. None if there is nothing."""
    graph = model.graph
    given = {x for x in graph.inputs if x.name in encoder_inputs}
    decoded = _downstream(graph, set(graph.inputs) - given, through_shapes=True)
    from_weights = _downstream(graph, {x for x in graph.initializers.values() if array(x).ndim > 1})
    encoded = (_downstream(graph, given) & from_weights) - decoded

    needed, pending = set(), list(graph.outputs)
    while pending:
        if (x := pending.pop()) not in needed:
            needed.add(x)
            pending += filter(None, node.inputs) if (node := x.producer()) and x not in encoded else ()
    crossing = [y for node in graph for y in node.outputs if y in needed and y in encoded]
    if not crossing:
        return None
    for index, x in enumerate(crossing):
        x.name, x.dtype = f"cross.{index}", ir.DataType.FLOAT
        shape = sizes(x)
        x.shape = ir.Shape([size if size > 0 else None for size in shape]) if shape else None
    encoder = ir.convenience.extract(graph, [x for x in graph.inputs if x in given], crossing)

    graph.inputs[:] = [x for x in graph.inputs if x in needed or x not in given]
    for x in crossing:
        graph.inputs.append(ir.Value(name=x.name, type=x.type, shape=x.shape))
        x.replace_all_uses_with(graph.inputs[-1])
    return ir.Model(encoder, ir_version=model.ir_version, producer_name=model.producer_name)


def _downstream(graph: ir.Graph, sources: set[ir.Value], through_shapes: bool = False) -> set[ir.Value]:
    reached = set(sources)
    for node in graph:
        if (through_shapes or node.op_type != "Shape") and not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached
