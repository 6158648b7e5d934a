"""Working out at export what does not depend on the inputs' values."""

import math

import numpy as np
import onnx_ir as ir

from tfquant.exporting.freezing import LARGE
from tfquant.exporting.onnx.edits import RESHAPES, array, constant, find, is_constant, producer, replace, rewire, sizes


def fold_constants(graph: ir.Graph) -> None:
    """TensorFlow has folded its own graph. This folds what tf2onnx adds: casts of indices, and changes of layout."""
    for node in find(graph, *RESHAPES, "Gather", "Cast", "Concat"):
        x = node.inputs[0]
        if not x or not all(map(is_constant, node.inputs)):
            continue
        if node.op_type == "Concat":
            values = np.concatenate(list(map(array, node.inputs)), node.attributes.get_int("axis"))
        elif node.op_type == "Cast":
            values = array(x).astype(ir.DataType(node.attributes["to"].as_int()).numpy())
        else:
            values = reshaped(node, array(x))
        if values.size < LARGE or len(x.uses()) == 1:  # A shared weight is stored once.
            replace(node.outputs[0], constant(graph, values))


def fix_reshapes(graph: ir.Graph) -> None:
    """Keras asks for the batch size at run time, although a single open size can be left for Reshape to find."""
    for node in find(graph, "Reshape"):
        x, shape = node.inputs
        if (wanted := sizes(node.outputs[0])) and wanted.count(-1) <= 1 and 0 not in wanted and not is_constant(shape):
            rewire(node, x, wanted)
        if (earlier := producer(x, "Reshape")) and is_constant(node.inputs[1]) and array(node.inputs[1]).all():
            rewire(node, earlier.inputs[0], node.inputs[1])


def reshaped(node: ir.Node, values: np.ndarray) -> np.ndarray:
    """What one of `RESHAPES`, or a Gather, makes of the values."""
    if node.op_type == "Gather":
        return np.take(values, array(node.inputs[1]), node.attributes.get_int("axis", 0))
    argument = tuple(array(node.inputs[1])) if len(node.inputs) > 1 else None
    match node.op_type:
        case "Transpose":
            return values.transpose(node.attributes.get_ints("perm"))
        case "Reshape":
            shape = argument or ()
            return values.reshape(
                [size or values.shape[axis] for axis, size in enumerate(shape)] if values.size else shape
            )
        case "Squeeze":
            return values.squeeze(argument)
        case "Unsqueeze":
            return np.expand_dims(values, argument or ())
        case "Flatten":
            return values.reshape(math.prod(values.shape[: node.attributes.get_int("axis", 1)]), -1)
    return values
