"""What quantization-aware training needs beyond `compile` and `fit`."""

from tfquant.training.distillation import distill
from tfquant.training.freezing import Freeze
from tfquant.training.monitoring import Monitor
