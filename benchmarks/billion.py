"""The peak memory of quantizing and exporting a Llama with a billion random weights. It needs the `hub` extra."""

import argparse
import resource
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras_hub import models

import tfquant

SIZES = {"hidden_dim": 2048, "intermediate_dim": 8192, "num_query_heads": 32, "num_key_value_heads": 8}
VOCABULARY = 49152


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=15)
    parser.add_argument("--windows", type=int, default=8, help="of 128 tokens, to calibrate on")
    parser.add_argument("--export-only", action="store_true", help="round to the nearest, which takes a minute")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    model = models.LlamaCausalLM(models.LlamaBackbone(VOCABULARY, options.layers, **SIZES, tie_word_embeddings=True))
    ids = np.random.default_rng(0).integers(0, VOCABULARY, (options.windows, 128), "int32")
    data = {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    start = time.perf_counter()

    def show(step: str) -> None:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
        print(f"{step} after {time.perf_counter() - start:.0f} s, with a peak of {peak:.1f} GB", flush=True)

    recipe = tfquant.Recipe.preset("onnxruntime-genai")
    if options.export_only:
        recipe = recipe.with_rules(tfquant.Rule(layer="dense", weight={"calibration": "minmax"}))
    quantized = tfquant.quantize(model, None if options.export_only else data, recipe)
    show(f"{model.count_params():,} weights quantized")
    del model  # The export does not need it.
    with tempfile.TemporaryDirectory() as folder:
        report = tfquant.export(quantized, Path(folder, "model.onnx"), {key: x[:2] for key, x in data.items()})
    show(f"{report.size / 1e6:.0f} MB exported")


if __name__ == "__main__":
    main()
