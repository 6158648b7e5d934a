"""Freezing ranges and batch norm partway through training."""

from typing import Any

import keras

from tfquant import _internals
from tfquant.errors import TfquantError
from tfquant.layers import Quantizer


class Freeze(keras.callbacks.Callback):
    """Fixes the ranges and the batch norms, so that the weights can settle on the grid that will be shipped.

    >>> quantized.fit(images, labels, epochs=5, callbacks=[Freeze(epoch=4)])

    Args:
        epoch: Freezes once this many epochs are done.
        step: Or once the optimizer has made this many steps.
        ranges: Whether the ranges stop being tracked and learned.
        batch_norm: Whether the batch norms become `trainable=False`.
    """

    def __init__(
        self, epoch: int | None = None, *, step: int | None = None, ranges: bool = True, batch_norm: bool = True
    ) -> None:
        super().__init__()
        if (epoch is None) == (step is None):
            raise TfquantError("Freeze takes either epoch or step. Give one of them.")
        self.epoch, self.step = epoch, step
        self._classes = (Quantizer,) * ranges + (keras.layers.BatchNormalization,) * batch_norm

    def on_train_begin(self, logs: Any = None) -> None:
        self._frozen = False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self.epoch is not None and epoch >= self.epoch:
            self._freeze()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.step is not None and not self._frozen and int(self.model.optimizer.iterations) >= self.step:
            self._freeze()

    def _freeze(self) -> None:
        self._frozen = True
        layers = [x for x in _internals.all_layers(self.model) if isinstance(x, self._classes) and x.trainable]
        for layer in layers:
            layer.trainable = False
            if isinstance(layer, Quantizer):
                layer.end_warm_up()
        if layers:
            self.model.make_train_function(force=True)
