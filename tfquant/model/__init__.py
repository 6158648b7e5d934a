"""The model that `quantize` returns, and what its `fit` and `load_weights` add to Keras's."""

from tfquant.model.fitting import Fitting
from tfquant.model.handover import class_for, hand_over
from tfquant.model.model import QuantizedModel
from tfquant.model.saving import save_model
