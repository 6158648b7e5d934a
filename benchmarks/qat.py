"""Top-1 of the exported file after quantization-aware training: Adam with cosine decay, batch 64."""

import sys
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
from common import Case, parser_for, print_table, run_onnx
from peers import tfmot_models

import tfquant

sys.path.append(str(Path(__file__).parents[1] / "tutorials"))
from digits import load_digits

# Eight bits need only a nudge; fewer have more to make up.
LEARNING_RATES = {"int8": 1e-4, "tfmot": 1e-4, "w4a4": 1e-3, "w2a4": 3e-3, "w4a4-distill": 1e-3}
BATCH_SIZE = 64


def fit(model: Any, train: tuple[np.ndarray, np.ndarray], rate: float, epochs: int, library: Any = keras) -> None:
    schedule = library.optimizers.schedules.CosineDecay(rate, epochs * len(train[0]) // BATCH_SIZE)
    model.compile(library.optimizers.Adam(schedule), library.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(*train, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)


def training_set(folder: str, case: Case, order: int | None = None) -> tuple[np.ndarray, np.ndarray]:
    images, labels = load_digits(folder)[0]
    if order is not None:  # Keras shuffles arrays in the same way, whatever its seed.
        rows = np.random.default_rng(order).permutation(len(images))
        images, labels = images[rows], labels[rows]
    return case.inputs(np.rint(images[..., None] * 255)), labels


def score(model: Any, case: Case) -> str:
    with tempfile.TemporaryDirectory() as folder:
        return f"{case.top1(run_onnx(tfquant.export(model, Path(folder, 'model.onnx')).path, case.x)):.2f}"


def measure(case: Case, train: tuple[np.ndarray, np.ndarray], runs: list[str], epochs: int) -> dict[str, str]:
    results = {"float": score(case.model, case)}
    for run in runs:
        keras.utils.set_random_seed(0)
        if run == "tfmot":
            import tf_keras

            _, quantized = tfmot_models(case)
            fit(quantized, train, LEARNING_RATES[run], epochs, tf_keras)
        else:
            quantized = tfquant.quantize(case.model, case.calibration, run.removesuffix("-distill"))
            results[f"{run.removesuffix('-distill')}, before training"] = score(quantized, case)
            trainer = tfquant.distill(quantized, case.model) if run.endswith("distill") else quantized
            fit(trainer, train, LEARNING_RATES[run], epochs)
        results[run] = score(quantized, case)
    return results


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--train", required=True, help="a folder of IDX files: the cases' training set")
    parser.add_argument("--runs", nargs="+", choices=LEARNING_RATES, default=["int8", "tfmot", "w4a4", "w2a4"])
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--order", type=int, help="a seed for another order of the training samples")
    arguments = parser.parse_args()
    columns = {}
    for case in map(Case, arguments.cases):
        train = training_set(arguments.train, case, arguments.order)
        columns[case.name] = measure(case, train, arguments.runs, arguments.epochs)
    print_table(columns)
