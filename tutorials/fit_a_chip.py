"""My chip has 16 kB of flash and 12 kB of RAM for the model: from a network that is too large to model.h."""

import keras
from digits import load_digits
from keras import layers
from mnist_cnn import accuracy, fit, parse_arguments

import tfquant

FLASH, RAM = 16_000, 12_000
INTEGERS = {"input_type": "int8", "output_type": "int8"}

arguments = parse_arguments(__doc__)
train, test = load_digits(arguments.data)
calibration = train[0][:256]
keras.utils.set_random_seed(0)
model = keras.Sequential([keras.Input((28, 28), name="image"), layers.Reshape((28, 28, 1))])
model.add(layers.Conv2D(24, 3, activation="relu"))
for filters in (32, 32):
    model.add(layers.Conv2D(filters, 3, strides=2, activation="relu"))
model.add(layers.Flatten())
model.add(layers.Dense(10, name="digit"))
fit(model, train, arguments.epochs, learning_rate=3e-3)

print("\n1. With 8 bits it needs too much of both.\n")
print(tfquant.export(tfquant.quantize(model, calibration, "tflite-micro"), "model.h", **INTEGERS).findings)

print("\n2. Only fewer channels lower the RAM.\n")
small = tfquant.prune(model, calibration, recipe="tflite-micro", max_arena=RAM, **INTEGERS)

print("\n3. Fewer bits save flash, where they cost least.\n")
recipe = tfquant.search(small, calibration, recipe="tflite-micro", max_bytes=FLASH, max_arena=RAM, **INTEGERS)
quantized = tfquant.quantize(small, calibration, recipe)
print(tfquant.inspect(quantized))

print("\n4. A little training wins back what was lost.\n")
fit(quantized, train, 1, learning_rate=1e-3)
print(tfquant.export(quantized, "model.h", test[0], **INTEGERS))
print(f"\nfloat accuracy      {accuracy(model, test):.2%}")
print(f"quantized accuracy  {accuracy(quantized, test):.2%}")
