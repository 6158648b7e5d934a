"""Transfer learning as Keras teaches it, with one more line: a base that knows the digits 0 to 4 learns 5 to 9.

It ends with a file for a phone, which takes a camera's bytes and holds its labels.
"""

import keras
from digits import load_digits
from keras import layers
from mnist_cnn import accuracy, fit, parse_arguments

import tfquant

arguments = parse_arguments(__doc__)
(images, labels), (test_images, test_labels) = load_digits(arguments.data)
images, test_images = images[..., None], test_images[..., None]
known = images[labels < 5], labels[labels < 5]
train = images[labels >= 5], labels[labels >= 5] - 5
test = test_images[test_labels >= 5], test_labels[test_labels >= 5] - 5

print("\n1. A pretrained base. In practice it comes from keras.applications or KerasHub.\n")
keras.utils.set_random_seed(0)
base = keras.Sequential([keras.Input((28, 28, 1))], name="base")
for filters in (16, 32):
    base.add(layers.Conv2D(filters, 3, strides=2))
    base.add(layers.BatchNormalization(momentum=0.9))
    base.add(layers.ReLU())
base.add(layers.Flatten())
fit(keras.Sequential([keras.Input((28, 28, 1)), base, layers.Dense(5)]), known, arguments.epochs, learning_rate=3e-3)

print("\n2. A new head on the frozen base.\n")
base.trainable = False
image = keras.Input((28, 28, 1), name="image")
model = keras.Model(image, layers.Dense(5, name="head")(base(image, training=False)))

model = tfquant.quantize(model, train[0][:256], "w8a8")  # The only line that a float script lacks.

model.summary(show_trainable=True)
fit(model, train, arguments.epochs, learning_rate=1e-3)
frozen = accuracy(model, test)

print("\n3. Unfreeze the base, except for its batch norms, and fine-tune.\n")
base = model.get_layer("base")
base.trainable = True
for layer in base.layers:
    if isinstance(layer, layers.BatchNormalization):
        layer.trainable = False
fit(model, train, arguments.epochs, learning_rate=1e-3)

print("\n4. A file with metadata. The model takes pixels / 255, and the file takes the pixels as they are.\n")
names = ["five", "six", "seven", "eight", "nine"]
print(tfquant.export(model, "transfer.tflite", test[0], labels=names, mean=0, std=255, input_type="uint8"))
print(f"\nfrozen base   {frozen:.1%}")
print(f"fine-tuned    {accuracy(model, test):.1%}")
