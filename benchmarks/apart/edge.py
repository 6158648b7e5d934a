"""Google's ai-edge-quantizer, which pins its own LiteRT. `peers.edge_files` runs this in its environment.

It reads a float file and the calibration data from a folder, and writes there a file for each of its algorithms.
"""

import re
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer
from ai_edge_quantizer.algorithm_manager import AlgorithmName
from ai_edge_quantizer.qtyping import TFLOperationName as Operator

# Its GPTQ covers only dense layers.
ALGORITHMS = {"min-max": AlgorithmName.MIN_MAX_UNIFORM_QUANT, "OCTAV": AlgorithmName.OCTAV, "MSE": AlgorithmName.MSE}
PRODUCTS = (Operator.CONV_2D, Operator.DEPTHWISE_CONV_2D, Operator.FULLY_CONNECTED)
# It averages the extremes of the batches, so single samples would clip far too much.
BATCH_SIZE = 64


def quantizer_for(source: str, bits: int, algorithm: AlgorithmName) -> Quantizer:
    """The first and the last kernel keep 8 bits, as in tfquant. Inputs and outputs stay float."""
    quantizer, interpreter = Quantizer(source), Interpreter(source)
    quantizer.add_static_config(".*", Operator.ALL_SUPPORTED, 8, 8)
    # With another pattern the first rule stays, for what this one lacks, such as 4-bit depthwise kernels.
    quantizer.add_static_config(".+", Operator.ALL_SUPPORTED, 8, bits, algorithm_key=algorithm)
    for port in Operator.INPUT, Operator.OUTPUT:
        quantizer.update_quantization_recipe(".+", port, algorithm_key=AlgorithmName.NO_QUANTIZE)
    names = {tensor["index"]: tensor["name"] for tensor in interpreter.get_tensor_details()}
    first, *_, last = (op for op in interpreter._get_ops_details() if op["op_name"] in PRODUCTS)
    for op in (first, last) if bits < 8 else ():
        quantizer.add_static_config(f"^{re.escape(names[op['outputs'][0]])};$", Operator(op["op_name"]), 8, 8)
    return quantizer


def main(folder: Path) -> None:
    source, x = str(folder / "float.tflite"), np.load(folder / "calibration.npy")
    ((signature, ports),) = Interpreter(source).get_signature_list().items()
    batches = [{ports["inputs"][0]: x[start : start + BATCH_SIZE]} for start in range(0, len(x), BATCH_SIZE)]
    ranges = quantizer_for(source, 8, ALGORITHMS["min-max"]).calibrate({signature: batches}, num_threads=2)
    for bits in 8, 4:
        for name, algorithm in ALGORITHMS.items():
            result = quantizer_for(source, bits, algorithm).quantize(ranges)
            (folder / "made" / f"{bits}-bit weights, {name}.tflite").write_bytes(result.quantized_model)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
