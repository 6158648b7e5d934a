"""What `search`, and `prune` with some training, make of a microcontroller's flash and RAM."""

import tempfile
from pathlib import Path

import keras
import numpy as np
from common import Case, parser_for, print_table
from peers import run_tflite
from qat import fit, training_set

import tfquant

TARGET = "tflite-micro"
# High enough for the batch norms to follow the batches, since pruning has shifted their statistics.
LEARNING_RATE = 3e-3


def describe(quantized: keras.Model, case: Case) -> str:
    with tempfile.TemporaryDirectory() as folder:
        report = tfquant.export(quantized, Path(folder, "model.tflite"))
        top1 = case.top1(run_tflite(report.path, case.x))
    return f"{report.size:,} bytes, arena {report.findings.arena_size:,}, {top1:.2f}"


def measure(case: Case, train: tuple[np.ndarray, np.ndarray], max_bytes: int, max_arena: int) -> dict[str, str]:
    model, data = case.model, case.calibration
    recipe = tfquant.search(model, data, max_bytes=max_bytes, recipe=TARGET)
    small = tfquant.prune(model, data, max_bytes=max_bytes, max_arena=max_arena, recipe=TARGET, verbose=False)
    pruned = tfquant.quantize(small, data, TARGET)
    results = {
        f"`{TARGET}`": describe(tfquant.quantize(model, data, TARGET), case),
        "`search`": describe(tfquant.quantize(model, data, recipe), case),
        "`prune`": describe(pruned, case),
    }
    keras.utils.set_random_seed(0)
    fit(pruned, train, LEARNING_RATE, epochs=2)
    return {**results, "`prune` and two epochs": describe(pruned, case)}


if __name__ == "__main__":
    parser = parser_for(__doc__)
    parser.add_argument("--train", required=True, help="a folder of IDX files: the cases' training set")
    parser.add_argument("--max-bytes", type=int, default=40_000)
    parser.add_argument("--max-arena", type=int, default=24_000)
    arguments = parser.parse_args()
    budgets, cases = (arguments.max_bytes, arguments.max_arena), map(Case, arguments.cases)
    print_table({case.name: measure(case, training_set(arguments.train, case), *budgets) for case in cases})
