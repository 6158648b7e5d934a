"""What a quantized model's `fit` does beyond Keras's."""

import functools
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant import _internals
from tfquant.layers import QuantizeWrapper
from tfquant.model.after_epoch import AfterEpoch
from tfquant.model.hysteresis import hysteresis
from tfquant.tasks import Preprocessing
from tfquant.tasks.preprocessing import fit_options

# Optimizers are used at up to 1e-3 for fine-tuning. The rates that train from scratch rely on batch norm to keep the
# steps in check: with fixed statistics, Adam at 1e-2 loses ten points on a small MobileNet, and SGD at 0.05 diverges.
_FASTEST_FINE_TUNING = float(np.float32(2e-3))


class Fitting:
    """For a model that is, or trains, a quantized one."""

    optimizer: keras.Optimizer

    def _network(self) -> keras.Model:
        """The quantized model. Keras would follow a property in search of things to save."""
        return self

    def fit(self, *args: Any, **kwargs: Any) -> keras.callbacks.History:
        """As in Keras. After each epoch, ranges and batch norms are brought in line with what inference sees."""
        # A task's own `fit` would preprocess the data a second time.
        fit = functools.partial(keras.Model.fit, self) if isinstance(self, Preprocessing) else super().fit  # type: ignore[misc]
        options = fit_options(self, *args, **kwargs)
        callbacks = options.get("callbacks") or []
        if not isinstance(self._network(), keras.Function) or isinstance(callbacks, keras.callbacks.CallbackList):
            return fit(**options)
        after_epoch = AfterEpoch(self._network(), options.get("x"), options.get("validation_split", 0.0))
        # The user's callbacks must see the new statistics, and may set the learning rate.
        callbacks = [after_epoch, *keras.tree.flatten(callbacks), _RateWatch()]
        return fit(**{**options, "x": after_epoch.data, "callbacks": callbacks})

    def train_step(self, data: Any) -> dict[str, Any]:
        """As in Keras, with hysteresis for the weights that have few bits."""
        with hysteresis(self._network()):
            return super().train_step(data)  # type: ignore[misc]

    def make_train_function(self, force: bool = False) -> None:
        """First makes the `auto` batch norms live, if the learning rate needs that."""
        waiting = [wrapper for wrapper in _norm_wrappers(self._network()) if wrapper.live == "auto"]
        if waiting and _highest_rate(self.optimizer) > _FASTEST_FINE_TUNING:
            force = True
            for wrapper in waiting:
                wrapper.live = True
        super().make_train_function(force)  # type: ignore[misc]


class _RateWatch(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch: int, logs: dict[str, float] | None = None) -> None:
        self.model.make_train_function()


def _norm_wrappers(model: keras.Model) -> list[QuantizeWrapper]:
    wrappers = (layer for layer in _internals.all_layers(model) if isinstance(layer, QuantizeWrapper))
    return [wrapper for wrapper in wrappers if wrapper.norm and wrapper.norm.trainable and wrapper.live]


def _highest_rate(optimizer: keras.Optimizer) -> float:
    """A schedule may start low and warm up, so it is read at steps far ahead too."""
    schedule = _internals.learning_rate_schedule(optimizer)
    if schedule is None:
        return float(tf.convert_to_tensor(optimizer.learning_rate))
    now = int(tf.convert_to_tensor(optimizer.iterations))
    return max(float(schedule(now + 2**power - 1)) for power in range(20))
