import keras
import numpy as np
import pytest
from keras import layers as L

import tfquant
from tests.models import normal
from tfquant import Recipe, Rule

X = normal(128, 4)


@pytest.mark.parametrize(
    "tail",
    [
        lambda: [L.Dense(6, "softmax")],
        lambda: [L.Dense(6, "softmax"), L.Reshape((1, 6))],
        lambda: [L.Dense(1, "sigmoid")],
    ],
    ids=["softmax", "reshaped", "sigmoid"],
)
def test_distillation_knows_probabilities_from_logits(tail):
    teacher, other = (keras.Sequential([keras.Input((4,)), *tail()]) for _ in range(2))
    student = tfquant.quantize(other, X, Recipe([Rule(weight="float16", activation="float16")]))
    trainer = tfquant.distill(student, teacher, loss="kl", temperature=1)
    trainer.compile(keras.optimizers.SGD(0.0))
    p, q = (np.asarray(model(X)) for model in (teacher, other))
    p, q = (np.concatenate([each, 1 - each], -1) if each.shape[-1] == 1 else each for each in (p, q))
    expected = (p * np.log(p / q)).sum(-1).mean()
    assert trainer.fit(X, batch_size=128, verbose=0).history["loss"][0] == pytest.approx(expected, rel=0.02)


def test_distillation_without_a_loss_has_no_dropout():
    model = keras.Sequential([keras.Input((4,)), L.Dense(16), L.Dropout(0.5, name="dropout"), L.Dense(2)])
    quantized = tfquant.quantize(model, X)
    trainer = tfquant.distill(quantized, model)
    trainer.compile(keras.optimizers.SGD(0.0))
    assert trainer.train_on_batch(X) < 1e-2 * np.mean(np.square(model(X)))
    assert quantized.get_layer("dropout").rate == 0.5
