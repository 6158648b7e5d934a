"""tfquant against TFLite's own converter, in TFLite Micro and in Vela: SQNR, arena, and operators on the CPU.

Beside the given cases, it builds five small models with seeded random weights. Needs the extra `micro`.
"""

import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf
from ai_edge_litert import schema_py_generated as schema
from common import Case, parser_for, print_table, sqnr
from keras import layers

import tfquant
from tfquant.quiet import quiet
from tfquant.runtimes.litert import open_tflite
from tfquant.runtimes.micro.interpreter import Interpreter
from tfquant.targets.micro.vela import compile_for

ACCELERATOR = "ethos-u55-128"
SAMPLES = 200


class Job(NamedTuple):
    model: keras.Model
    calibration: np.ndarray
    x: np.ndarray
    explicit: keras.Model | None = None
    """For a streaming model: the same with its state as further inputs and outputs, as the converter needs it."""


def unet(x: keras.KerasTensor) -> keras.KerasTensor:
    skips = []
    for filters in (8, 16):
        skips.append(layers.Conv2D(filters, 3, padding="same", activation="relu")(x))
        x = layers.MaxPooling2D()(skips[-1])
    for filters in (32, 16):
        x = layers.Conv2D(filters, 3, padding="same", activation="relu")(x)
        x = layers.Concatenate()([layers.UpSampling2D()(x), skips.pop()])
    return layers.Conv2D(2, 1)(x)


def detector(x: keras.KerasTensor) -> keras.KerasTensor:
    for filters in (8, 16):
        x = layers.Conv2D(filters, 3, 2, "same", activation="relu")(x)
    return layers.Conv2D(2, 1, activation="sigmoid")(x) * 4 + 4 * np.float32(np.mgrid[:8, :8].T)


def causal(x: keras.KerasTensor) -> keras.KerasTensor:
    x = layers.Conv1D(16, 1)(x)
    for rate in (1, 2, 4, 8):
        x = layers.Add()([x, layers.Conv1D(16, 3, padding="causal", dilation_rate=rate, activation="relu")(x)])
    return layers.Conv1D(4, 1)(x)


def noise(*shape: int) -> np.ndarray:
    return np.random.normal(size=(256 + SAMPLES, *shape)).astype("float32")


def built(body: Callable[[keras.KerasTensor], keras.KerasTensor], *shape: int) -> Job:
    x = keras.Input(shape)
    return Job(keras.Model(x, body(x)), *np.split(noise(*shape), [256]))


def streaming(kind: type[layers.RNN], state_count: int) -> Job:
    """One step for each call."""
    x, states = keras.Input((1, 10), 1, name="a"), [keras.Input((32,), 1, name=f"s{i}") for i in range(state_count)]
    stateful, unrolled, head = kind(32, stateful=True), kind(32, unroll=True, return_state=True), layers.Dense(4)
    y, *after = unrolled(x, initial_state=states)
    model, explicit = keras.Model(x, head(stateful(x))), keras.Model([x, *states], [head(y), *after])
    unrolled.set_weights(stateful.get_weights())
    return Job(model, *np.split(noise(1, 10), [256]), explicit)


def in_order(step: Callable[[list], list], inputs: list[keras.KerasTensor], x: np.ndarray) -> tuple[list, np.ndarray]:
    """Feeds each sample with the state that the last one left. Returns each call's inputs, and the first output."""
    states, feeds, results = [np.zeros(state.shape, "float32") for state in inputs[1:]], [], []
    for sample in x:
        feeds.append([sample[None], *states])
        y, *states = step(feeds[-1])
        results.append(y)
    return feeds, np.concatenate(results)


def float_run(job: Job, x: np.ndarray) -> tuple[list, np.ndarray]:
    if not job.explicit:
        return [[sample[None]] for sample in x], job.model.predict(x, verbose=0)
    return in_order(job.explicit.predict_on_batch, job.explicit.inputs, x)


def stock_file(job: Job) -> bytes:
    model, feeds = job.explicit or job.model, float_run(job, job.calibration)[0]
    inputs = [keras.Input(x.shape[1:], 1, name=f"input{i}") for i, x in enumerate(model.inputs)]
    converter = tf.lite.TFLiteConverter.from_keras_model(
        keras.Model(inputs, model(inputs if job.explicit else inputs[0]))
    )
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ({f"input{i}": x for i, x in enumerate(feed)} for feed in feeds)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    with quiet():
        return converter.convert()


def measure(job: Job, content: bytes, expected: np.ndarray) -> dict[str, str]:
    session, model = open_tflite(content), schema.ModelT.InitFromPackedBuf(content, 0)
    main, signature = model.subgraphs[0], model.signatureDefs[0]
    names = {port.tensorIndex: port.name.decode() for port in signature.inputs + signature.outputs}
    try:
        interpreter = Interpreter(content, len(main.outputs))
    except RuntimeError:
        return {"SQNR, dB": "does not load"}

    def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        return dict(zip(map(names.get, main.outputs), interpreter([feed[names[i]] for i in main.inputs]), strict=True))

    actual = in_order(replace(session, call=call).run, session.stored_inputs, job.x)[1]
    estimate = compile_for(ACCELERATOR, content).estimate
    return {
        "SQNR, dB": f"{sqnr(expected, actual):.1f}",
        "file, bytes": f"{len(content):,}",
        "arena, bytes": f"{interpreter.arena_size:,}",
        "operators on the CPU": str(len(estimate.cpu_ops)),
    }


def column(job: Job, path: Path) -> dict[str, str]:
    expected, files = float_run(job, job.x)[1], {"stock": stock_file(job)}
    for title, preset in (("tfquant", "tflite-micro"), ("tfquant `w4a8`", "w4a8")):
        recipe = replace(tfquant.Recipe.preset(preset), target="ethos-u")
        quantized = tfquant.quantize(job.model, job.calibration, recipe)
        tfquant.export(quantized, path, input_type="int8", output_type="int8", allow_float=False)
        files[title] = path.read_bytes()
    cells = {title: measure(job, content, expected) for title, content in files.items()}
    return {f"{row}: {title}": found.get(row, "") for row in cells["tfquant"] for title, found in cells.items()}


def main() -> None:
    keras.utils.set_random_seed(0)
    cases = map(Case, parser_for(__doc__).parse_args().cases)
    jobs = {case.name: Job(case.model, case.calibration, case.x[:: len(case.x) // SAMPLES]) for case in cases}
    jobs |= {"U-Net": built(unet, 32, 32, 3), "detector": built(detector, 32, 32, 3), "causal": built(causal, 64, 4)}
    jobs |= {"GRU": streaming(layers.GRU, 1), "LSTM": streaming(layers.LSTM, 2)}
    with tempfile.TemporaryDirectory() as folder:
        print_table({name: column(job, Path(folder, "model.tflite")) for name, job in jobs.items()})


if __name__ == "__main__":
    main()
