"""Dynamic-range and float16 TFLite files beside the stock converter's: bytes, latency, top-1 and SQNR."""

import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from common import Case, interleaved, parser_for, print_table, sqnr
from peers import run_tflite

import tfquant


def convert(case: Case, path: Path, types: list[tf.DType]) -> Path:
    converter = tf.lite.TFLiteConverter.from_keras_model(case.model)
    converter.optimizations, converter.target_spec.supported_types = [tf.lite.Optimize.DEFAULT], types
    with contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())
    return path


def loaded(path: Path, sample: np.ndarray) -> Interpreter:
    interpreter = Interpreter(str(path), num_threads=1)
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], sample)
    return interpreter


def measure(case: Case, folder: Path) -> dict[str, str]:
    dynamic = tfquant.quantize(case.model, case.calibration, "int8-dynamic")
    files = {
        "TFLite converter, dynamic range": convert(case, folder / "a.tflite", []),
        "tfquant `int8-dynamic`": tfquant.export(dynamic, folder / "b.tflite").path,
        "TFLite converter, float16": convert(case, folder / "c.tflite", [tf.float16]),
        "tfquant `float16=True`": tfquant.export(case.model, folder / "d.tflite", float16=True).path,
    }
    interpreters = [loaded(path, case.x[:1]) for path in files.values()]
    times = interleaved([each.invoke for each in interpreters], rounds=20, repeats=50)
    exact, results = case.model.predict(case.x, verbose=0), {}
    for index, (name, path) in enumerate(files.items()):
        y, ratio = run_tflite(path, case.x), times[index] / times[index - index % 2]
        results[name] = f"{path.stat().st_size:,} bytes; {ratio:.2f}; {case.top1(y):.2f} / {sqnr(exact, y):.1f}"
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print_table({path.name: measure(Case(path), Path(scratch)) for path in parser_for(__doc__).parse_args().cases})
