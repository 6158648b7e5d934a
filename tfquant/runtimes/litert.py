"""Running a file in LiteRT."""

from dataclasses import replace
from importlib.metadata import version

import keras
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter

from tfquant.quiet import native_logs_off
from tfquant.runtimes.session import METADATA_KEY, Metadata, Session

RUNTIME = f"LiteRT {version('ai-edge-litert')}"


def open_tflite(content: bytes) -> Session:
    """Runs the file with LiteRT's default kernels, as an application would."""
    interpreter = Interpreter(model_content=content)
    inputs, outputs = interpreter.get_input_details(), interpreter.get_output_details()
    model = schema.Model.GetRootAs(content)
    # A signature has the names that the model's author chose, but not every file has one.
    input_names, output_names = ([port["name"] for port in side] for side in (inputs, outputs))
    if model.SignatureDefsLength():
        signature = schema.SignatureDefT.InitFromObj(model.SignatureDefs(0))
        by_index = {port["index"]: port for port in (*inputs, *outputs)}
        sides = signature.inputs, signature.outputs
        input_names, output_names = ([port.name.decode() for port in side] for side in sides)
        inputs, outputs = ([by_index[port.tensorIndex] for port in side] for side in sides)
    shapes: list[tuple[int, ...]] = []

    def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        arrays = [feed[name] for name in input_names]
        if shapes != [x.shape for x in arrays]:
            for port, x in zip(inputs, arrays, strict=True):
                interpreter.resize_tensor_input(port["index"], x.shape)
            with native_logs_off():  # It announces its kernels.
                interpreter.allocate_tensors()
            shapes[:] = [x.shape for x in arrays]
        for port, x in zip(inputs, arrays, strict=True):
            interpreter.set_tensor(port["index"], x)
        interpreter.invoke()
        return {name: interpreter.get_tensor(port["index"]) for name, port in zip(output_names, outputs, strict=True)}

    specs = list(map(_spec, input_names, inputs))
    grids = {
        name: {"dtype": np.dtype(port["dtype"]).name, "scale": scale, "zero_point": port["quantization"][1]}
        for name, port in zip([*input_names, *output_names], [*inputs, *outputs], strict=True)
        if (scale := port["quantization"][0])
    }
    return Session(RUNTIME, call, specs, output_names, replace(_metadata(model), grids=grids))


def _spec(name: str, port: dict) -> keras.KerasTensor:
    shape, dtype = [None if size < 0 else int(size) for size in port["shape_signature"]], np.dtype(port["dtype"])
    return keras.KerasTensor(shape, "string" if dtype.kind == "S" else dtype.name, name=name)


def _metadata(model: schema.Model) -> Metadata:
    for entry in map(model.Metadata, range(model.MetadataLength())):
        if entry.Name() == METADATA_KEY.encode():
            return Metadata.from_json(model.Buffers(entry.Buffer()).DataAsNumpy().tobytes())
    return Metadata()
