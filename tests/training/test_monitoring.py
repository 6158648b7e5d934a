import keras
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

import tfquant
from tests.models import normal, small_cnn, sqnr
from tfquant.training import Monitor

IMAGES, TARGETS = normal(32, 8, 8, 1), normal(32, 10)


def test_logs_each_layer_to_history_and_tensorboard(tmp_path):
    quantized = tfquant.quantize(small_cnn(), IMAGES, "w4a8")
    quantized.compile(keras.optimizers.SGD(0.1), "mse", run_eagerly=True)
    louder = 2 * IMAGES
    monitor = Monitor(iter([louder]), log_dir=tmp_path)
    history = quantized.fit(IMAGES, TARGETS, epochs=2, callbacks=[monitor], verbose=0).history

    assert {key.split("/")[0] for key in history} == {"loss", "image", "conv1", "depthwise", "pool", "classifier"}
    low, high = history["image/range_min"][-1], history["image/range_max"][-1]
    step = (high - low) / 255
    rounded = np.clip(np.rint(louder / step) * step, low, high)
    assert history["image/clipped"][-1] == np.mean(np.abs(louder - rounded) > step / 2) > 0.03
    assert history["image/activation_sqnr"][-1] == pytest.approx(sqnr(louder, rounded), abs=0.01)
    # What a ReLU removes is not clipping.
    assert history["conv1/range_min"] == [0, 0] and history["conv1/clipped"][-1] < 0.2
    assert history["depthwise/weight_sqnr"][-1] < history["conv1/weight_sqnr"][-1] - 10

    events = EventAccumulator(str(tmp_path)).Reload().Tensors("depthwise/weight_sqnr")
    assert [event.step for event in events] == [0, 1]
    written = [float(make_ndarray(event.tensor_proto)) for event in events]
    assert written == pytest.approx(history["depthwise/weight_sqnr"])
    assert "image/clipped" in quantized.fit(IMAGES, TARGETS, callbacks=[monitor], verbose=0).history


def test_watches_the_student_of_a_distillation():
    model = small_cnn()
    trainer = tfquant.distill(tfquant.quantize(model, IMAGES), model)
    trainer.compile("sgd", run_eagerly=True)
    assert trainer.fit(IMAGES, callbacks=[Monitor(IMAGES)], verbose=0).history["classifier/weight_sqnr"][0] > 30


def test_refuses_a_float_model():
    model = small_cnn()
    model.compile("sgd", "mse")
    with pytest.raises(tfquant.TfquantError, match="no quantizer"):
        model.fit(IMAGES, TARGETS, callbacks=[Monitor(IMAGES)], verbose=0)
