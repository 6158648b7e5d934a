"""Google's ai-edge-quantizer, which pins its own LiteRT. `peers.edge_files` runs this in its environment.

It reads a float file and the calibration data from a folder, and writes there a file for each of its algorithms.
"""

import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, qtyping
from ai_edge_quantizer.algorithm_manager import AlgorithmName

ALGORITHMS = {
    "min-max": AlgorithmName.MIN_MAX_UNIFORM_QUANT,
    "OCTAV": AlgorithmName.OCTAV,
    "MSE": AlgorithmName.MSE,
    "GPTQ": AlgorithmName.GPTQ,
}


def main(folder: Path) -> None:
    source = str(folder / "float.tflite")
    ((signature, ports),) = Interpreter(source).get_signature_list().items()
    samples = [{ports["inputs"][0]: x[None]} for x in np.load(folder / "calibration.npy")]
    for bits in 8, 4:
        for name, algorithm in ALGORITHMS.items():
            quantizer = Quantizer(source)
            # Operators for which an algorithm or a width is not made keep this first rule.
            quantizer.add_static_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 8, 8)
            quantizer.add_static_config(".*", qtyping.TFLOperationName.ALL_SUPPORTED, 8, bits, algorithm_key=algorithm)
            for port in qtyping.TFLOperationName.INPUT, qtyping.TFLOperationName.OUTPUT:
                quantizer.update_quantization_recipe(".*", port, algorithm_key=AlgorithmName.NO_QUANTIZE)
            result = quantizer.quantize(quantizer.calibrate({signature: samples}, num_threads=2))
            (folder / "made" / f"{bits}-bit weights, {name}.tflite").write_bytes(result.quantized_model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
