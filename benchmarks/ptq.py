"""Post-training quantization beside onnxruntime's and TFLite's: accuracy of the exported file, time, size, latency."""

import functools
import tempfile
from pathlib import Path

import onnxruntime
from common import Case, latencies, parser_for, print_table, run_onnx, seconds, sqnr
from peers import onnxruntime_quantize, run_tflite, tflite_quantize

import tfquant

PEER = "onnxruntime percentile"


def measure(case: Case, folder: Path) -> dict[str, dict[str, str]]:
    float_file = tfquant.export(case.model, folder / "float.onnx").path
    reference = run_onnx(float_file, case.x)
    files, times = {}, {}
    for name, method in (("onnxruntime min-max", "MinMax"), (PEER, "Percentile")):
        files[name] = folder / f"{method}.onnx"
        times[name] = seconds(functools.partial(onnxruntime_quantize, case, float_file, files[name], method))
    files["TFLite converter"] = folder / "model.tflite"
    times["TFLite converter"] = seconds(lambda: tflite_quantize(case.model, case.calibration, folder / "model.tflite"))
    for preset in ("int8", "w4a8"):
        name, made = f"tfquant `{preset}`", []
        times[name] = seconds(lambda: made.append(tfquant.quantize(case.model, case.calibration, preset)))  # noqa: B023
        files[name] = tfquant.export(made[0], folder / f"{preset}.onnx").path

    accuracy = {"float": f"{case.top1(reference):.2f}"}
    for name, path in files.items():
        outputs = (run_onnx if path.suffix == ".onnx" else run_tflite)(path, case.x)
        accuracy[name] = f"{case.top1(outputs):.2f} / {sqnr(reference, outputs):.1f}"

    timed = {"float": float_file} | {name: files[name] for name in (PEER, "tfquant `int8`", "tfquant `w4a8`")}
    feed = {onnxruntime.InferenceSession(float_file).get_inputs()[0].name: case.x[:1]}
    speeds = dict(zip(timed, latencies(timed.values(), feed, 20, 10), strict=True))
    return {
        "Top-1 % / SQNR in dB": accuracy,
        f"Seconds to quantize (ratio to {PEER})": {n: f"{t:.1f} ({t / times[PEER]:.2f})" for n, t in times.items()},
        "Bytes": {name: f"{path.stat().st_size:,}" for name, path in files.items()},
        f"Latency of one sample, as a ratio to {PEER}": {name: f"{t / speeds[PEER]:.2f}" for name, t in speeds.items()},
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        results = {path.name: measure(Case(path), Path(scratch)) for path in parser_for(__doc__).parse_args().cases}
    for title in next(iter(results.values())):
        print(f"\n{title}\n")
        print_table({name: tables[title] for name, tables in results.items()})
