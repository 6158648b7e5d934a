"""Reading and running TFLite files with LiteRT alone."""

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

_KINDS = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


class File:
    def __init__(self, content):
        self.content = content
        self.model = schema.ModelT.InitFromPackedBuf(content, 0)
        self.graph = self.model.subgraphs[0]
        self.inputs, self.outputs = self._tensors(self.graph.inputs), self._tensors(self.graph.outputs)
        self.types = {type_of(tensor) for tensor in self.graph.tensors}
        self.kinds = [_KINDS[self.model.operatorCodes[op.opcodeIndex].builtinCode] for op in self.graph.operators]

    def operands(self, kind):
        """The input tensors, then the output tensors, of the only operation of this kind."""
        (op,) = (op for op, own in zip(self.graph.operators, self.kinds, strict=True) if own == kind)
        return self._tensors([*op.inputs, *op.outputs])

    def values(self, tensor):
        data = self.model.buffers[tensor.buffer].data
        if type_of(tensor) != "int4":
            return data.view(type_of(tensor)).reshape(tensor.shape)
        nibbles = np.stack([data % 16, data // 16], axis=1).ravel()[: np.prod(tensor.shape)].astype(int)
        return np.where(nibbles > 7, nibbles - 16, nibbles).reshape(tensor.shape)

    def run(self, data):
        """The outputs in the file's order, for inputs in that order or by name."""
        names = [tensor.name.decode() for tensor in self.inputs]
        feed = data if isinstance(data, dict) else dict(zip(names, keras.tree.flatten(data), strict=True))
        results = Interpreter(model_content=self.content).get_signature_runner("serving_default")(**feed)
        return [results[port.name.decode()] for port in self.model.signatureDefs[0].outputs]

    def run_micro(self, x):
        """The only output in TFLite Micro's reference kernels, for one float input."""
        from tflite_micro import runtime

        interpreter, results = runtime.Interpreter.from_bytes(self.content, arena_size=2**22), []
        for batch in np.split(x, len(x) // self.inputs[0].shape[0]):
            interpreter.set_input(batch, 0)
            interpreter.invoke()
            results.append(interpreter.get_output(0))
        return np.concatenate(results)

    def _tensors(self, indices):
        return [self.graph.tensors[index] for index in indices]


def type_of(tensor):
    return _TYPES[tensor.type]


def grid_of(tensor):
    return tensor.quantization.scale.item(), tensor.quantization.zeroPoint.item()
