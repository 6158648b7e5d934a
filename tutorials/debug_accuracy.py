"""From a bad 4-bit model to a good one: writes report.html and recipe.json."""

import keras
from digits import load_digits
from keras import layers
from mnist_cnn import fit, parse_arguments

import tfquant
from tfquant import Recipe, Rule

arguments = parse_arguments(__doc__)
train, test = load_digits(arguments.data)
calibration, images, labels = train[0][:256], test[0][:512], test[1][:512]

keras.utils.set_random_seed(0)
x = image = keras.Input((28, 28), name="image")
x = layers.Reshape((28, 28, 1), name="reshape")(x)
for name, layer in {
    "stem": layers.Conv2D(16, 5, strides=2),
    "depthwise1": layers.DepthwiseConv2D(3),
    "pointwise1": layers.Conv2D(32, 1),
    "depthwise2": layers.DepthwiseConv2D(3, strides=2),
    "pointwise2": layers.Conv2D(96, 1),
}.items():
    layer.name = name
    x = layers.BatchNormalization(momentum=0.9, name=f"{name}_bn")(layer(x))
    x = layers.ReLU(name=f"{name}_relu")(x)
x = layers.GlobalAveragePooling2D(name="pool")(x)
model = keras.Model(image, layers.Dense(10, name="logits")(x), name="digits")
fit(model, train, arguments.epochs, learning_rate=1e-2)

print("\n1. Four bits everywhere, plainly rounded, with one scale a kernel. What would that make of each layer?\n")
rule = Rule(
    weight={"format": "int4", "granularity": "tensor", "calibration": "minmax"},
    bias="int32",
    activation={"format": "uint4", "calibration": "minmax"},
)
naive = Recipe([rule], equalize=False, compensate=False, correct_bias=False, repair=False)
print(tfquant.inspect(model, naive))

print("\n2. Where does the accuracy go? report.html shows the same with charts.\n")
result = tfquant.compare(model, tfquant.quantize(model, calibration, naive), images, labels)
result.save("report.html")
print(result)
stages = {"4 bits everywhere": result}

print("\n3. Take the suggestions. Once the worst causes are gone, the next ones show.\n")
recipe = naive
for attempt in ("first", "second", "third", "fourth"):
    print(*result.suggestions, sep="\n")
    recipe = recipe.with_rules(*result.suggestions)
    result = tfquant.compare(model, tfquant.quantize(model, calibration, recipe), images, labels)
    stages[f"{attempt} suggestions"] = result

print("\n4. Or start from the default recipe, and let search spend 4 bits a weight where they matter.\n")
recipe = tfquant.search(model, calibration, average_bits=4)
recipe.save("recipe.json")
print(recipe.to_json())
stages["search"] = tfquant.compare(model, tfquant.quantize(model, calibration, recipe), images, labels)

for title, result in stages.items():
    print(f"{title:20} accuracy {result.metric.quantized:.1%}, SQNR {result.sqnr:4.1f} dB, {result.bytes:,} bytes")
print(f"{'float':20} accuracy {result.metric.reference:.1%}")
