"""Fitting each layer to the float model's outputs."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Recipe, Rule
from tfquant.graph.walking import Walk, most_held
from tfquant.ptq import stages
from tfquant.ptq.gptq import descend, round_compensating
from tfquant.ptq.moments import Moments
from tfquant.ptq.regression import Part, refit
from tfquant.tracing import trace

FOUR_BITS = Recipe([Rule(weight="int4")], repair=False)


def correlated(count, seed):
    return normal(count, 6, seed=seed) @ normal(6, 32, seed=9) + 1


def refitted(inputs, exact, kernel):
    layer = L.Dense(kernel.shape[-1])
    layer.build(inputs.shape)
    parts = [Part(*map(tf.constant, pair)) for pair in zip(np.split(inputs, 8), np.split(exact, 8), strict=True)]
    return refit(Moments(layer, 4608), kernel[None], parts, centered=True)


def test_the_regression_agrees_with_least_squares():
    exact, kernel = normal(4096, 5) + 2, normal(5, 3, seed=1)
    inputs = exact @ np.float32(np.eye(5) + 0.1 * normal(5, 5, seed=2)) + 0.3 * normal(4096, 5, seed=3)
    change, shift = refitted(inputs, exact, kernel)
    expected = np.linalg.lstsq(np.c_[inputs, np.ones(4096)], exact @ kernel, rcond=None)[0]
    np.testing.assert_allclose(np.r_[kernel + change[0], shift[None]], expected, atol=0.06)


def test_noise_that_few_samples_seem_to_explain_is_not_fitted():
    inputs, kernel = normal(48, 40), normal(40, 30, seed=1)
    noise = 0.1 * normal(48, 40, seed=2)
    overfitted = np.linalg.lstsq(inputs, noise @ kernel, rcond=None)[0]
    assert np.square(refitted(inputs, inputs + noise, kernel).change).sum() < np.square(overfitted).sum() / 100


def test_descent_ends_where_no_single_step_helps():
    x, weights = np.float64(normal(300, 70) @ normal(70, 70, seed=1)), np.float64(normal(1, 70, 4, seed=2))
    moments = (x.T @ x / 300)[None]

    def error(rounded):
        return ((rounded - weights) * (moments @ (rounded - weights))).sum(1)

    start = rounded = round_compensating(weights, moments + 20 * np.eye(70), 0.5, -8, 7)[0]
    for _ in range(20):
        rounded = np.rint(descend(weights, moments, rounded, 0.5, -8, 7)) * 0.5
    assert error(rounded).sum() < 0.95 * error(start).sum()
    assert all(
        (error(rounded + step * row[:, None]) >= error(rounded)).all() for row in np.eye(70) for step in (-0.5, 0.5)
    )


@pytest.mark.parametrize("is_residual", [False, True])
def test_later_layers_make_up_for_earlier_ones_on_unseen_data(is_residual, monkeypatch):
    x = keras.Input((32,))
    y = L.Dense(32, name="coarse")(x)
    branch = L.Dense(32)(L.Dense(64, "relu")(y))
    model = as_if_trained(keras.Model(x, y + branch if is_residual else branch))
    recipe = Recipe([Rule(weight="int8"), Rule(name="coarse", weight="int2")], repair=False)

    def reached():
        return sqnr(model(correlated(256, 1)), tfquant.quantize(model, correlated(1024, 0), recipe)(correlated(256, 1)))

    fitted = reached()
    monkeypatch.setattr(stages, "layers_to_walk", lambda *_: [])
    assert fitted > reached() + 6


@pytest.mark.parametrize("count", [1, 2, 9])
def test_with_very_few_samples_the_fit_does_no_harm(count, monkeypatch):
    model = as_if_trained(keras.Sequential([keras.Input((32,)), L.Dense(32, "relu"), L.Dense(32, "relu"), L.Dense(8)]))

    def reached():
        return sqnr(
            model(normal(256, 32, seed=1)),
            tfquant.quantize(model, normal(count, 32), FOUR_BITS)(normal(256, 32, seed=1)),
        )

    fitted = reached()
    monkeypatch.setattr(stages, "layers_to_walk", lambda *_: [])
    assert fitted > reached() - 1


def test_a_walk_holds_only_what_is_still_needed():
    x = keras.Input((4,))
    kept = L.Dense(3)(x)
    graph = trace(keras.Model(x, L.Dense(3)(L.Dense(5)(L.Dense(7)(kept))) + kept))
    walk = Walk(graph, [[normal(2, 4)]])
    walk.advance(3, lambda node, args, kwargs: node.run(args, kwargs))
    assert [y.shape for y in walk.values[0]] == [(2, 3), (2, 5)]
    assert most_held(graph, graph.nodes, [normal(2, 4)]) == 3 + 7
