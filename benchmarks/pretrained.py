"""Pretrained transformers from Hugging Face: each preset's error, size, latency and memory, beside other tools'.

It needs the `hub` extra. Without text files it reads the language reference that comes with Python.
"""

import argparse
import re
import resource
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_hub
import numpy as np
import onnxruntime
from common import alone, latencies, print_table, sqnr
from huggingface_hub import hf_hub_download
from onnxruntime.quantization import QuantType, quant_pre_process, quantize_dynamic
from safetensors import safe_open
from scipy.special import log_softmax
from tokenizers import Tokenizer

import tfquant

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilgpt2": "distilbert/distilgpt2",
}
# Without VNNI, full signed weights saturate.
DYNAMIC = {
    "quantize_dynamic": {},
    "quantize_dynamic, reduce_range": {"reduce_range": True},
    "quantize_dynamic, uint8": {"weight_type": QuantType.QUInt8},
}
NO_RULES = tfquant.Recipe([])
KERAS_MODES = ("int8", "int4", "gptq")
Inputs = dict[str, np.ndarray]


def load(name: str) -> keras.Model:
    if name == "distilgpt2":
        return keras_hub.models.GPT2CausalLM.from_preset(f"hf://{MODELS[name]}", preprocessor=None)
    backbone = keras_hub.models.Backbone.from_preset(f"hf://{MODELS[name]}")
    if name == "minilm":
        return backbone
    classifier = keras_hub.models.DistilBertTextClassifier(backbone, 2, preprocessor=None)
    heads = {"pre_classifier": classifier.pooled_dense, "classifier": classifier.output_dense}
    with safe_open(hf_hub_download(MODELS[name], "model.safetensors"), "np") as stored:
        for key, layer in heads.items():  # KerasHub converts only the backbone.
            layer.kernel.assign(stored.get_tensor(f"{key}.weight").T)
            layer.bias.assign(stored.get_tensor(f"{key}.bias"))
    return classifier


def read_text(path: Path | None, half: int) -> str:
    if path:
        return path.read_text(encoding="utf-8")
    prose = " ".join(" ".join(text for _, text in sorted(topics.items())).split())
    sentences = list(dict.fromkeys(re.findall(r"[A-Z][a-z][\w ,’-]{40,}\.", prose)))
    return "\n".join(np.array_split(sentences, 2)[half])


def tokenize(name: str, text: str, count: int) -> Inputs:
    """Windows of 128 tokens for the language model. For the encoders, each line up to its first tab, in 48."""
    repository = MODELS["distilgpt2" if name == "distilgpt2" else "minilm"]
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    if name == "distilgpt2":
        ids = np.array(tokenizer.encode(text).ids[: count * 128], "int32").reshape(count, 128)
        return {"token_ids": ids, "padding_mask": np.ones_like(ids)}
    tokenizer.enable_truncation(48)
    tokenizer.enable_padding(length=48)
    rows = tokenizer.encode_batch([line.partition("\t")[0] for line in text.splitlines()[:count]])
    ids, mask = np.array([(row.ids, row.attention_mask) for row in rows], "int32").transpose(1, 0, 2)
    return {"token_ids": ids, "padding_mask": mask} | ({"segment_ids": np.zeros_like(ids)} if name == "minilm" else {})


def write(name: str, preset: str | None, path: Path, calibration: Inputs, training: Inputs | None = None) -> float:
    """Returns the process's peak memory in GB."""
    keras.utils.set_random_seed(0)
    model = load(name)
    # Without rules nothing is rounded, but each einsum becomes a matrix product, which `quantize_dynamic` needs.
    exported = tfquant.quantize(model, calibration, preset) if preset else tfquant.quantize(model, None, NO_RULES)
    if training:
        trainer = tfquant.distill(exported, model, loss="mse")
        steps = -(-len(training["token_ids"]) // 16)
        trainer.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-5, steps)))
        trainer.fit(training, batch_size=16, verbose=0)
    tfquant.export(exported, path, {key: x[:2] for key, x in calibration.items()})
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def in_keras(name: str, mode: str, calibration: Inputs, test: Inputs) -> tuple[np.ndarray, int]:
    """The last output, and the weights' bytes, after Keras's own `quantize`. Its GPTQ leaves tables and head alone."""
    keras.utils.set_random_seed(0)
    model, configs = load(name), keras.quantizers
    if mode == "gptq":
        windows = calibration["token_ids"]
        sizes = {"num_samples": len(windows), "sequence_length": windows.shape[1], "group_size": 32}
        unused_tokenizer = object()
        model.quantize(config=configs.GPTQConfig(list(windows), unused_tokenizer, activation_order=True, **sizes))
    elif mode == "int4":
        model.quantize(config=configs.Int4QuantizationConfig(activation_quantizer=None, block_size=32))
    else:
        model.quantize(mode)
    outputs = keras.tree.flatten(model.predict(test, batch_size=4, verbose=0))[-1]
    return outputs, sum(weight.numpy().nbytes for weight in model.weights)


def outputs_of(session: onnxruntime.InferenceSession, inputs: Inputs) -> np.ndarray:
    """The last output, for one sample at a time."""
    count = len(inputs["token_ids"])
    return np.concatenate([session.run(None, {k: x[i : i + 1] for k, x in inputs.items()})[-1] for i in range(count)])


def error(name: str, inputs: Inputs, reference: np.ndarray, outputs: np.ndarray) -> str:
    if name == "distilgpt2":
        expected, found = log_softmax(reference, -1), log_softmax(outputs, -1)
        return f"KL {np.sum(np.exp(expected) * (expected - found), -1).mean():.3f}"
    visible = inputs["padding_mask"].astype(bool) if name == "minilm" else ...
    return f"{sqnr(reference[visible], outputs[visible]):.1f} dB"


def measure(name: str, options: argparse.Namespace, folder: Path) -> dict[str, str]:
    files = options.prose if name == "distilgpt2" else options.sentences
    seen, unseen = (read_text(path, half) for half, path in enumerate(files))
    counts = (32, 8) if name == "distilgpt2" else (128, 128)
    calibration, test = (tokenize(name, text, count) for text, count in zip((seen, unseen), counts, strict=True))

    rows = ["float", *DYNAMIC, *options.presets]
    rows += ["int4-groups, distilled"] * (name == "minilm" and options.distill > 0)
    paths, peaks = {row: folder / f"{name} {row}.onnx" for row in rows}, {}
    for row, path in paths.items():
        if row in DYNAMIC and not path.exists():
            prepared = folder / "prepared.onnx"
            quant_pre_process(paths["float"], prepared, skip_symbolic_shape=True)
            quantize_dynamic(prepared, path, per_channel=True, **DYNAMIC[row])
        elif not path.exists():
            preset, _, distilled = row.partition(",")
            training = tokenize(name, seen, options.distill) if distilled else None
            peaks[row] = alone(write, name, None if row == "float" else preset, path, calibration, training)

    sessions = {row: onnxruntime.InferenceSession(path) for row, path in paths.items()}
    sample = {key: x[:1] for key, x in test.items()}
    times = latencies(paths.values(), sample, 5, 4)
    reference, cells = outputs_of(sessions["float"], test), {}
    for (row, session), time in zip(sessions.items(), times, strict=True):
        parts = [] if row == "float" else [error(name, test, reference, outputs_of(session, test))]
        parts += [f"{paths[row].stat().st_size / 1e6:.1f} MB", f"{time / times[0]:.2f} × float's time"]
        cells[row] = ", ".join([*parts, f"peak {peaks[row]:.1f} GB"] if row in peaks else parts)
    del sessions
    for mode in (mode for mode in options.keras if mode != "gptq" or name == "distilgpt2"):
        outputs, size = alone(in_keras, name, mode, calibration, test)
        cells[f"Keras, {mode}"] = f"{error(name, test, reference, outputs)}, {size / 1e6:.1f} MB"
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--presets", nargs="*", default=["int8-dynamic", "int4-groups", "int8"])
    parser.add_argument("--keras", nargs="*", choices=KERAS_MODES, default=KERAS_MODES, help="Keras's own modes")
    texts = {"nargs": 2, "type": Path, "default": [None, None], "metavar": ("CALIBRATION", "TEST")}
    parser.add_argument("--sentences", **texts, help="for the encoders: files with a sentence on each line")
    parser.add_argument("--prose", **texts, help="for the language model: files of running text")
    parser.add_argument("--distill", type=int, default=0, metavar="N", help="also distill minilm on N sentences")
    parser.add_argument("--keep", type=Path, help="a folder that keeps the ONNX files; those in it are not made again")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        (folder := options.keep or Path(temporary)).mkdir(exist_ok=True)
        print_table({name: measure(name, options, folder) for name in options.models})


if __name__ == "__main__":
    main()
