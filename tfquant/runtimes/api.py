"""`run`: an exported file's outputs, from the file alone."""

import os
from pathlib import Path

import keras
import numpy as np

from tfquant.data import Columns, Data, Nested
from tfquant.errors import TfquantError, check_choice, summary
from tfquant.files import PathLike, as_path
from tfquant.progress import progress
from tfquant.quiet import quiet
from tfquant.runtimes.onnxruntime import open_onnx
from tfquant.runtimes.session import Session
from tfquant.streaming import Carry, Function, Links
from tfquant.streaming.steps import steps_of

RUNNABLE = (".onnx", ".tflite")


@quiet()
def run(path: PathLike, data: Data, *, steps: int | None = None, batch_size: int | None = None) -> Nested[np.ndarray]:
    """Runs an ONNX or TFLite file in onnxruntime or LiteRT, and returns what the model's `predict` would.

    >>> probabilities = run("model.tflite", images)

    Args:
        path: The file. Whatever its integer types, layout and batch size, inputs and outputs are the Keras model's.
        data: Inputs of any kind that `quantize` takes. A file with a state runs them in order, starting from zeros.
        steps: The most batches to take from `data`.
        batch_size: Samples to run at once. With a state, the number of streams: row `i + batch_size` continues row `i`.
    """
    session = open_file(path)
    columns = Columns(session.metadata.columns)
    stream, links = steps_of(data, inputs_of(session), session.links, steps, batch_size, columns)
    call = stepper(session, links)
    results = zip(*(call(batch.inputs) for batch in progress(stream, f"Running in {session.runtime}")), strict=True)
    parts = dict(zip(session.outputs, results, strict=True))

    def joined(name: str) -> np.ndarray:
        if len({y.shape[1:] for y in parts[name]}) > 1:
            raise TfquantError(f"The output {name!r} differs in shape between batches. Run each shape on its own.")
        return np.concatenate(list(map(np.atleast_1d, parts[name])))

    only = session.outputs[0] if len(session.outputs) == 1 else session.outputs
    return keras.tree.map_structure(joined, session.metadata.outputs or only)


def is_runnable(source: object) -> bool:
    """Whether it is the path of a file that `run` takes."""
    return isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in RUNNABLE


def open_file(path: PathLike) -> Session:
    """Loads an exported file in the runtime for its kind."""
    if not isinstance(path, str | os.PathLike):
        raise TfquantError(f"run takes the path of an exported file, not a {type(path).__name__}. Export it first.")
    path = as_path(path)
    check_choice("file type", path.suffix.lower(), RUNNABLE)
    if not path.is_file():
        raise TfquantError(f"There is no file {path}. Check the path.")
    try:
        if path.suffix.lower() == ".onnx":
            return open_onnx(path)
        from tfquant.runtimes.litert import open_tflite

        return open_tflite(path.read_bytes())
    except Exception as error:  # Runtimes share no base class for their errors.
        raise TfquantError(f"{path} does not load: {summary(error)}. Export it again.") from error


def inputs_of(session: Session) -> Nested[keras.KerasTensor]:
    """Nested as the model has them, unless states come on top."""
    specs, nested = {x.name: x for x in session.inputs}, session.metadata.inputs
    is_whole = nested is not None and keras.tree.flatten(nested) == list(specs)
    return keras.tree.map_structure(specs.get, nested) if is_whole else session.inputs


def stepper(session: Session, links: Links) -> Function:
    """Runs one batch after another, of any size, and carries the linked states."""

    def call(inputs: list[np.ndarray]) -> list[np.ndarray]:
        try:
            return session.run(inputs)
        except Exception as error:
            raise TfquantError(f"The file fails in {session.runtime}: {summary(error)}. Check the data.") from error

    return Carry(call, links)
