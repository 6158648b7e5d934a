"""From a model's name on Hugging Face to a checked ONNX file. It needs the `hub` extra, and downloads the model."""

import argparse
import inspect

import keras
import keras_hub
import numpy as np
import onnxruntime

import tfquant

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("name", nargs="?", default="distilbert/distilgpt2", help="a language model that KerasHub converts")
parser.add_argument("--preset", default="int8-dynamic")
options = parser.parse_args()

model = keras_hub.models.CausalLM.from_preset(f"hf://{options.name}")
model.preprocessor.sequence_length = 64
model.compile(sampler="greedy")

# Calibrate on text like the text that the model will read. Here, the descriptions of Keras's layers stand in for it.
layers = [layer for _, layer in inspect.getmembers(keras.layers, inspect.isclass)]
texts = list(dict.fromkeys(" ".join(inspect.getdoc(layer).split()) for layer in layers))
calibration, test = texts[::2], texts[1::16]

quantized = tfquant.quantize(model, calibration, options.preset)
prompt = "The best thing about the city is"
print("float:    ", repr(model.generate(prompt, max_length=24)))
print("quantized:", repr(quantized.generate(prompt, max_length=24)))

print(tfquant.export(quantized, "language_model.onnx", test))

# The file takes tokens, of any length. Here it predicts each next token of texts that calibration did not see.
tokens, _, is_real = model.preprocessor(test)
session = onnxruntime.InferenceSession("language_model.onnx")
feed = {spec.name: np.asarray(tokens[spec.name], model.input[spec.name].dtype) for spec in session.get_inputs()}
agrees = session.run(None, feed)[0].argmax(-1) == np.argmax(model(tokens), -1)
print(f"the file picks the float model's token {agrees[np.asarray(is_real)].mean():.1%}")
