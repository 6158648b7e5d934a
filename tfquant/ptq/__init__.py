"""Post-training quantization."""

from tfquant.ptq.api import calibrate, quantize
