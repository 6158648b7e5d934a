"""A 4-bit language model in onnxruntime-genai: its error, size, speed and memory, beside that of genai's own builder.

It needs the `hub` and `genai` extras. The builder needs PyTorch and transformers, so it may have its own Python.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import keras_hub
import numpy as np
import onnxruntime
import onnxruntime_genai as genai
from common import alone, print_table
from pretrained import read_text
from scipy.special import log_softmax

import tfquant

WINDOW, NEW_TOKENS = 128, 64
BUILDS = {"builder": [], "builder, k_quant_last": ["--extra_options", "algo_config=k_quant_last"]}


def load(name: str) -> keras_hub.models.CausalLM:
    return keras_hub.models.CausalLM.from_preset(f"hf://{name}", preprocessor=None)


def windows(tokenizer: genai.Tokenizer, text: str, count: int) -> dict[str, np.ndarray]:
    ids = np.int32(tokenizer.encode(text[: 16 * count * WINDOW])[: count * WINDOW]).reshape(count, WINDOW)
    return {"token_ids": ids, "padding_mask": np.ones_like(ids)}


def build(python: str, name: str, folder: Path, extra: list[str]) -> float:
    """Returns the builder's peak memory in GB."""
    with tempfile.TemporaryDirectory() as cache:
        flags = ["-m", name, "-o", folder, "-p", "int4", "-e", "cpu", "-c", cache]
        options = [*(extra or ["--extra_options"]), "hf_token=false"]
        process = subprocess.Popen([python, "-m", "onnxruntime_genai.models.builder", *flags, *options])
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"The builder failed in {python}. It needs torch, transformers and onnxruntime-genai.")
    return usage.ru_maxrss / 1e6


def quantize(name: str, folder: Path, calibration: dict[str, np.ndarray]) -> float:
    """Returns the process's peak memory in GB."""
    quantized = tfquant.quantize(load(name), calibration, "onnxruntime-genai")
    tfquant.export(quantized, folder, {key: x[:2] for key, x in calibration.items()}, tokenizer=f"hf://{name}")
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def float_logits(name: str, test: dict[str, np.ndarray]) -> np.ndarray:
    return load(name).predict(test, batch_size=1, verbose=0)


def divergence(folder: Path, test: dict[str, np.ndarray], reference: np.ndarray) -> float:
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    pasts = [x for x in session.get_inputs() if x.name.startswith("past")]
    size = genai_size(folder)
    empty = {x.name: np.zeros((1, x.shape[1], 0, size), "float32") for x in pasts}
    total = []
    for ids, logits in zip(np.int64(test["token_ids"]), reference, strict=True):
        found = session.run(["logits"], {"input_ids": ids[None], "attention_mask": np.ones_like(ids)[None], **empty})
        expected = log_softmax(logits, -1)
        total.append(np.sum(np.exp(expected) * (expected - log_softmax(found[0][0], -1)), -1).mean())
    return float(np.mean(total))


def genai_size(folder: Path) -> int:
    """That of each head."""
    return json.loads((folder / "genai_config.json").read_text())["model"]["decoder"]["head_size"]


def open_model(folder: Path, threads: int) -> genai.Model:
    config = genai.Config(str(folder))
    config.overlay(json.dumps({"model": {"decoder": {"session_options": {"intra_op_num_threads": threads}}}}))
    return genai.Model(config)


def tokens_a_second(model: genai.Model, prompt: np.ndarray) -> float:
    settings = genai.GeneratorParams(model)
    length = len(prompt) + NEW_TOKENS + 1
    settings.set_search_options(max_length=length, min_length=length, do_sample=False)
    generator = genai.Generator(model, settings)
    generator.append_tokens(prompt)
    generator.generate_next_token()
    start = time.perf_counter()
    for _ in range(NEW_TOKENS):
        generator.generate_next_token()
    return NEW_TOKENS / (time.perf_counter() - start)


def measure(options: argparse.Namespace, root: Path) -> dict[str, dict[str, str]]:
    folders, peaks = {row: root / row for row in (*BUILDS, "tfquant")}, {}
    for row, extra in BUILDS.items():
        if not folders[row].exists():
            peaks[row] = build(options.builder_python, options.name, folders[row], extra)
    tokenizer = genai.Tokenizer(open_model(folders["builder"], 1))
    seen, unseen = (read_text(path, half) for half, path in enumerate(options.prose))
    calibration, test = windows(tokenizer, seen, 32), windows(tokenizer, unseen, 8)
    if not folders["tfquant"].exists():
        peaks["tfquant"] = alone(quantize, options.name, folders["tfquant"], calibration)

    reference = alone(float_logits, options.name, test)
    models = [open_model(folder, options.threads) for folder in folders.values()]
    turns = [[tokens_a_second(model, test["token_ids"][0]) for model in models] for _ in range(9)]
    speeds = dict(zip(folders, map(median, zip(*turns, strict=True)), strict=True))
    return {
        row: {
            "KL divergence": f"{divergence(folder, test, reference):.3f}",
            "MB": f"{sum(file.stat().st_size for file in folder.glob('model.onnx*')) / 1e6:.1f}",
            "Tokens a second": f"{speeds[row]:.0f} ({speeds[row] / speeds['builder, k_quant_last']:.2f})",
            "Peak memory": f"{peaks[row]:.1f} GB" if row in peaks else "",
        }
        for row, folder in folders.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--builder-python", default=sys.executable)
    parser.add_argument("--prose", nargs=2, type=Path, default=[None, None], metavar=("CALIBRATION", "TEST"))
    parser.add_argument("--threads", type=int, default=1, help="for generating")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models; those in it are not made again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        print_table(measure(options, options.keep or Path(temporary)))


if __name__ == "__main__":
    main()
