"""What each subcommand does."""

import json
import runpy
from argparse import Namespace
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

import keras
import numpy as np

import tfquant
from tfquant.analysis.results import Comparison
from tfquant.data import Data, Nested, TableOptions, named_inputs, read_data, read_labels
from tfquant.errors import TfquantError, check_choice, summary
from tfquant.exporting.pixels import is_image
from tfquant.exporting.report import describe_check
from tfquant.files import as_path, protect, replacing
from tfquant.graph import read_record
from tfquant.loading.frozen import frozen_inputs, is_frozen_graph, read_frozen
from tfquant.model import save_model
from tfquant.recipe import as_recipe
from tfquant.runtimes.api import inputs_of, is_runnable, open_file
from tfquant.tasks.texts import is_text_file, read_texts
from tfquant.tracing import trace

_FOR_BUDGETS = ("max_bytes", "max_arena", "recipe", "input_type", "output_type", "accelerator", "steps")


def dispatch(arguments: Namespace) -> None:
    """Runs the subcommand, unless its output would overwrite one of its inputs."""
    given = vars(arguments)
    inputs = (given.get(name) for name in ("model", "quantized", "data", "labels", "recipe"))
    protect(given.get("output"), *inputs, *given.get("code", ()))
    globals()[arguments.command](arguments)


def quantize(arguments: Namespace) -> None:
    """Writes the quantized model, and prints how close it is to the float one."""
    output, recipe = Path(arguments.output), as_recipe(arguments.recipe)
    check_choice("model file type", output.suffix.lower(), (".h5", ".keras"))
    model = _model(arguments, arguments.model)
    quantized = tfquant.quantize(model, _data(arguments, model, recipe.states), recipe, steps=arguments.steps)
    save_model(quantized, output)
    print(f"Wrote {output}." if arguments.data else f"Wrote {output}. It has no ranges yet: train it before export.")
    check = read_record(quantized).check
    if check.sqnrs:
        print(describe_check(check.sqnrs, check.kls))


def export(arguments: Namespace) -> None:
    """Writes the file, and prints its report."""
    model = arguments.model if is_frozen_graph(arguments.model) else _model(arguments, arguments.model)
    names = ("allow_float", "input_type", "output_type", "batch_size", "layout", "opset", "pack", "float_bias", "steps")
    options = {name: getattr(arguments, name) for name in (*names, "target", "accelerator", "vnni", "allow_mismatch")}
    options |= {"cache": arguments.cache, "tokenizer": arguments.tokenizer}
    float16 = False if arguments.float16 is None else arguments.float16 or True
    options |= {"input_range": arguments.input_range, "labels": arguments.labels, **_normalization(arguments, model)}
    _show(arguments, tfquant.export(model, arguments.output, _data(arguments, model), float16=float16, **options))


def run(arguments: Namespace) -> None:
    """Writes an exported file's outputs as `.npy` or `.npz`."""
    output, session = Path(arguments.output), open_file(arguments.model)
    check_choice("output file type", output.suffix.lower(), (".npy", ".npz"))
    names = keras.tree.flatten(session.metadata.outputs or session.outputs)
    if output.suffix.lower() == ".npy" and len(names) > 1:
        raise TfquantError(f"{arguments.model} has the outputs {names}, and a .npy file holds one. Write a .npz file.")
    data = _read(arguments, inputs_of(session), session.metadata.states)
    arrays = keras.tree.flatten(
        tfquant.run(arguments.model, data, steps=arguments.steps, batch_size=arguments.batch_size)
    )
    with replacing(output) as draft, draft.open("wb") as file:
        if output.suffix.lower() == ".npy":
            np.save(file, arrays[0])
        else:
            np.savez(file, **dict(zip(names, arrays, strict=True)))
    print(f"Wrote {output}: {', '.join(f'{name} {y.shape}' for name, y in zip(names, arrays, strict=True))}.")


def dump(arguments: Namespace) -> None:
    """Writes the folder of integers."""
    model = _model(arguments, arguments.model)
    data = _data(arguments, model)
    tfquant.dump(model, data, arguments.output, floats=arguments.floats, weights_only=data is None)
    print(f"Wrote {arguments.output}.")


def inspect(arguments: Namespace) -> None:
    """Prints what each layer would become."""
    _show(arguments, tfquant.inspect(_model(arguments, arguments.model), arguments.recipe))


def compare(arguments: Namespace) -> None:
    """Prints the comparison, and writes its page if asked to."""
    is_file = is_runnable(arguments.quantized)
    if is_file and arguments.output:
        raise TfquantError(
            "The HTML page shows each layer, so it needs the quantized Keras model. Give that, or no -o."
        )
    model = _model(arguments, arguments.model)
    quantized = arguments.quantized if is_file else _model(arguments, arguments.quantized)
    states = open_file(quantized).metadata.states if is_file else read_record(quantized).states
    labels = read_labels(arguments.labels) if arguments.labels else None
    result = tfquant.compare(model, quantized, _data(arguments, model, states), labels, steps=arguments.steps)
    if arguments.output and isinstance(result, Comparison):
        result.save(arguments.output)
    _show(arguments, result)


def search(arguments: Namespace) -> None:
    """Writes or prints the recipe."""
    model = _model(arguments, arguments.model)
    options = {name: getattr(arguments, name) for name in ("average_bits", "min_sqnr", "max_drop", *_FOR_BUDGETS)}
    options["labels"] = read_labels(arguments.labels) if arguments.labels else None
    recipe = tfquant.search(model, _data(arguments, model, as_recipe(arguments.recipe).states), **options)
    if arguments.output:
        recipe.save(arguments.output)
    print(f"Wrote {arguments.output}." if arguments.output and not arguments.json else recipe.to_json().rstrip())


def prune(arguments: Namespace) -> None:
    """Writes the smaller float model, and prints what was cut."""
    check_choice("model file type", Path(arguments.output).suffix.lower(), (".h5", ".keras"))
    model = _model(arguments, arguments.model)
    options = {name: getattr(arguments, name) for name in ("keep", *_FOR_BUDGETS)}
    data = _data(arguments, model, as_recipe(arguments.recipe).states)
    save_model(tfquant.prune(model, data, **options), arguments.output)
    print(f"Wrote {arguments.output}.")


def _normalization(arguments: Namespace, model: keras.Model | str) -> dict[str, np.ndarray]:
    """The flags that prepare the data also tell a `.tflite` file's loader how to prepare a picture."""
    is_default = (arguments.scale, arguments.mean, arguments.std) == (1, (0,), (1,))
    is_for_an_app = arguments.labels or arguments.input_range or not arguments.data
    if is_default or not is_for_an_app or Path(arguments.output).suffix.lower() != ".tflite" or isinstance(model, str):
        return {}
    if arguments.data and not any(map(is_image, trace(model).flat_inputs)):
        return {}
    return {"mean": np.divide(arguments.mean, arguments.scale), "std": np.divide(arguments.std, arguments.scale)}


def _model(arguments: Namespace, path: str) -> keras.Model:
    defined: dict[str, object] = {}
    for file in arguments.code:
        try:
            defined.update(runpy.run_path(str(as_path(file))))
        except Exception as error:  # The user's own code ran.
            raise TfquantError(f"Running {file} failed: {summary(error)}. Correct the file or its path.") from error
    custom_objects = {name: value for name, value in defined.items() if callable(value)}
    return tfquant.load(path, custom_objects or None, safe_mode=not arguments.unsafe)


def _data(arguments: Namespace, model: keras.Model | str, states: Collection[str] = ()) -> Data:
    if arguments.data is None:
        return None
    if is_text_file(arguments.data) and not isinstance(model, str):
        return read_texts(model, arguments.data)
    if is_frozen_graph(model):
        return _read(arguments, frozen_inputs(read_frozen(as_path(model))), ())
    return _read(arguments, trace(model).inputs, states or read_record(model).states)


def _read(arguments: Namespace, inputs: Nested[keras.KerasTensor], states: Collection[str]) -> Data:
    """The data for the inputs that are not states."""
    if states:
        inputs = {name: x for name, x in named_inputs(inputs).items() if name not in states}
    options = {name: getattr(arguments, name) for name in ("key", "scale", "mean", "std")}
    table = TableOptions(**{field.name: getattr(arguments, field.name) for field in fields(TableOptions)})
    return read_data(arguments.data, inputs, table=table, **options)


def _show(arguments: Namespace, result: Any) -> None:
    print(json.dumps(result.to_dict(), indent=2) if arguments.json else result)
