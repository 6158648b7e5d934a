"""The sizes that a file with open ones starts from."""

from collections.abc import Sequence

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType


def with_true_shapes(content: bytes, input_shapes: Sequence[Sequence[int]]) -> bytes:
    """Gives each tensor the shape that it has for these inputs. Which sizes are open stays as it is.

    The converter writes 1 for each open size. A runtime that takes shapes as they are written would go wrong.
    """
    interpreter = Interpreter(
        model_content=content, experimental_op_resolver_type=OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    ports = list(zip(interpreter.get_input_details(), input_shapes, strict=True))
    for port, shape in ports:
        interpreter.resize_tensor_input(port["index"], shape)
    interpreter.allocate_tensors()
    for port, shape in ports:
        interpreter.set_tensor(port["index"], np.zeros(shape, port["dtype"]))
    interpreter.invoke()
    shapes = {tensor["index"]: tensor["shape"] for tensor in interpreter.get_tensor_details()}
    del interpreter

    edited = bytearray(content)
    main = schema.Model.GetRootAs(edited).Subgraphs(0)
    for index in range(main.TensorsLength()):
        tensor = main.Tensors(index)
        if tensor.ShapeSignatureLength() == len(shapes.get(index, ())) > 0:
            tensor.ShapeAsNumpy()[:] = shapes[index]
    return bytes(edited)
