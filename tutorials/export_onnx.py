"""Exports quantized.h5 to quantize_results/quantized_model.onnx, and scores that file in onnxruntime."""

from pathlib import Path

import numpy as np
import onnxruntime
from digits import load_digits
from mnist_cnn import accuracy, parse_arguments, train_float_model

import tfquant

arguments = parse_arguments(__doc__)
train, test = load_digits(arguments.data)
if not (Path("float.h5").exists() and Path("quantized.h5").exists()):  # mnist_cnn_ptq.py writes them.
    model = train_float_model(train, arguments.epochs)
    model.save("float.h5")
    tfquant.quantize(model, train[0][:256]).save("quantized.h5")

report = tfquant.export("quantized.h5", "quantize_results/quantized_model.onnx", data=test[0])
print(report)

(logits,) = onnxruntime.InferenceSession(report.path).run(None, {"image": test[0]})
float_report = tfquant.export("float.h5", "quantize_results/float_model.onnx")

print(f"\n{'':24}accuracy  ONNX file")
print(f"{'float':24}{accuracy(tfquant.load('float.h5'), test):8.2%}  {float_report.size:>9,} bytes")
print(f"{'quantized, in Keras':24}{accuracy(tfquant.load('quantized.h5'), test):8.2%}")
print(f"{'quantized, onnxruntime':24}{np.mean(logits.argmax(-1) == test[1]):8.2%}  {report.size:>9,} bytes")
