"""Sony's Model Compression Toolkit, which needs TensorFlow 2.15. `peers.mct_outputs` runs this in its environment.

It reads a case from a folder, and writes there what each setting's Keras simulation gives for the test set.
"""

import inspect
import pickle
import sys
from pathlib import Path

import keras
import model_compression_toolkit as mct
import numpy as np
from mct_quantizers import QuantizationMethod
from model_compression_toolkit.core.common import BaseNode
from model_compression_toolkit.core.common.network_editors import NodeNameScopeFilter
from model_compression_toolkit.target_platform_capabilities.constants import KERNEL_ATTR, WEIGHTS_N_BITS
from model_compression_toolkit.target_platform_capabilities.tpc_models.imx500_tpc.v1_0 import tpc

# Sony's chip has powers of two. Other runtimes allow any range.
RANGES = {"powers of two": QuantizationMethod.POWER_OF_TWO, "any range": QuantizationMethod.UNIFORM}
BATCH_SIZE = 32


class KernelOf(NodeNameScopeFilter):
    """Selects a layer, but not the activation that MCT splits off it."""

    def apply(self, node: BaseNode) -> bool:
        return bool(super().apply(node) and node.weights)


def rebuilt(shape: tuple[int, ...], layers: list[tuple]) -> keras.Model:
    """The model in Keras 2, from each layer's class, config, inputs and weights."""
    tensors = [keras.Input(shape)]
    for kind, config, inputs, weights in layers:
        cls = getattr(keras.layers, kind)
        known = inspect.signature(cls.__init__).parameters
        options = {key: value for key, value in config.items() if key in known and not isinstance(value, dict)}
        layer = cls(**{**options, "name": f"layer_{len(tensors)}_"})  # MCT adds to a name, so none is part of another.
        operands = [tensors[index] for index in inputs]
        tensors.append(layer(operands if len(operands) > 1 else operands[0]))
        layer.set_weights(list(map(np.float32, weights)))
    return keras.Model(tensors[0], tensors[-1])


def quantize(model: keras.Model, x: np.ndarray, bits: int, method: QuantizationMethod, epochs: int = 0) -> keras.Model:
    """The first and the last kernel keep 8 bits, as in tfquant. With `epochs`, by the gradient method."""
    linear, _, other = tpc.get_op_quantization_configs()
    linear, other = (each.clone_and_edit(activation_quantization_method=method) for each in (linear, other))
    narrow = linear.clone_and_edit(attr_to_edit={KERNEL_ATTR: {WEIGHTS_N_BITS: bits}})
    platform = tpc.generate_tpc(other, narrow, [linear, narrow] if bits < 8 else [narrow], "benchmark")
    config = mct.core.CoreConfig()
    products = keras.layers.Conv2D, keras.layers.Dense
    first, *_, last = (layer.name for layer in model.layers if isinstance(layer, products))
    for name in (first, last) if bits < 8 else ():
        config.bit_width_config.set_manual_weights_bit_width([KernelOf(name)], 8, "kernel")

    def batches() -> list[list[np.ndarray]]:
        return [[x[start : start + BATCH_SIZE]] for start in range(0, len(x), BATCH_SIZE)]

    options = {"core_config": config, "target_platform_capabilities": platform}
    if not epochs:
        return mct.ptq.keras_post_training_quantization(model, batches, **options)[0]
    schedule = mct.gptq.get_keras_gptq_config(epochs)
    return mct.gptq.keras_gradient_post_training_quantization(model, batches, schedule, **options)[0]


def main(folder: Path, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    calibration, x = np.load(folder / "calibration.npy"), np.load(folder / "x.npy")
    model = rebuilt(x.shape[1:], pickle.loads((folder / "layers.pickle").read_bytes()))
    outputs = {"float": model.predict(x, verbose=0)}
    for bits in 8, 4:
        for name, method in RANGES.items():
            outputs[f"{bits}-bit weights, {name}"] = quantize(model, calibration, bits, method).predict(x, verbose=0)
    if epochs:
        trained = quantize(model, calibration, 4, RANGES["any range"], epochs)
        outputs["4-bit weights, gradient method"] = trained.predict(x, verbose=0)
    np.savez(folder / "outputs.npz", **outputs)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
