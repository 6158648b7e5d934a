"""From fit to a microcontroller: trains a small model, quantizes it, trains it some more, and writes model.h."""

import keras
from digits import load_digits
from keras import layers
from mnist_cnn import accuracy, fit, parse_arguments

import tfquant

arguments = parse_arguments(__doc__)
train, test = load_digits(arguments.data)
keras.utils.set_random_seed(0)

# Strides shrink the image early. The largest tensors that are alive at once set the RAM that a model needs.
model = keras.Sequential(
    [
        keras.Input((28, 28), name="image"),
        layers.Reshape((28, 28, 1)),
        layers.Conv2D(8, 5, strides=2, activation="relu"),
        layers.Conv2D(16, 3, strides=2, activation="relu"),
        layers.Flatten(),
        layers.Dense(10, name="digit"),
    ]
)
fit(model, train, arguments.epochs, learning_rate=3e-3)

quantized = tfquant.quantize(model, train[0][:256], "tflite-micro")
fit(quantized, train, 1, learning_rate=1e-4)

# The header holds the model, the arena's size and a test vector. The report is from TFLite Micro itself.
integers = {"input_type": "int8", "output_type": "int8", "allow_float": False}
print(tfquant.export(quantized, "model.h", test[0], **integers))

# The same model for an NPU: Vela compiles it, and says what stays on the CPU.
print(tfquant.export(quantized, "model.tflite", test[0], target="ethos-u", accelerator="ethos-u55-128", **integers))

print(f"float accuracy      {accuracy(model, test):.2%}")
print(f"quantized accuracy  {accuracy(quantized, test):.2%}")
