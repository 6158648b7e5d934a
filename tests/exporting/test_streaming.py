"""Models that carry a state from call to call."""

import keras
import numpy as np
import onnxruntime
import pytest
import scipy.signal
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L

import tfquant
from tests.models import as_if_trained, normal, sqnr
from tfquant import Recipe, Rule, TfquantError
from tfquant.runtimes.litert import open_tflite
from tfquant.runtimes.micro.interpreter import Interpreter as MicroInterpreter
from tfquant.runtimes.session import from_integers, to_integers

X = normal(24, 1, 3)
CELLS = Recipe.preset("int8").with_rules(Rule(layer="cell", activation="int16"))
PAIRED = Recipe.preset("int8").replace(states={"h": 1})
INT8 = {"input_type": "int8", "output_type": "int8"}


def stateful(*stack, streams=1):
    return as_if_trained(keras.Sequential([keras.Input((1, 3), batch_size=streams, name="x"), *stack]))


def accumulator():
    """Its output is the sum of the first feature so far."""
    model = stateful(L.SimpleRNN(1, activation=None, use_bias=False, stateful=True, name="total"))
    model.set_weights([np.array([[1.0], [0], [0]]), np.ones((1, 1))])
    return model


def states_of(model):
    return [variable.numpy() for layer in model.layers for variable in keras.tree.flatten(getattr(layer, "states", []))]


def stepwise(model, x, streams=1):
    return np.concatenate([model(rows) for rows in np.split(x, len(x) // streams)])


def fed_back(model, x):
    """For a model whose first input is the data, and whose further inputs and outputs are its states."""
    states, results = [np.zeros((1, *state.shape[1:]), "float32") for state in model.inputs[1:]], []
    for row in x:
        y, *states = map(np.asarray, model([row[None], *states]))
        results.append(y)
    return np.concatenate(results)


def as_firmware(report, x, states):
    """Runs the file in its runtime, and copies each state's bytes from the output to the input."""
    if report.path.suffix == ".onnx":
        session = onnxruntime.InferenceSession(report.path)

        def call(**feed):
            return dict(zip(report.outputs, session.run(None, feed), strict=True))

        shapes = {port.name: (1, *port.shape[1:]) for port in session.get_inputs()}
    else:
        call = Interpreter(str(report.path)).get_signature_runner()
        shapes = {name: port["shape"] for name, port in call.get_input_details().items()}
    ports, results = report.interface, []
    assert all(ports[name] == ports[output] for name, output in states.items())
    carried = {name: np.full(shapes[name], ports[name]["zero_point"], ports[name]["dtype"]) for name in states}
    for row in np.clip(np.rint(x / ports["x"]["scale"]) + ports["x"]["zero_point"], -128, 127).astype("int8"):
        outputs = call(x=row[None], **carried)
        carried = {name: outputs[output] for name, output in states.items()}
        results.append(outputs[report.outputs[0]])
    port = ports[report.outputs[0]]
    return (np.concatenate(results).astype("float32") - port["zero_point"]) * port["scale"]


def test_calibration_runs_the_data_in_order_and_leaves_every_state_alone():
    model, ones = accumulator(), np.ones((20, 1, 3), "float32")
    model(-ones[:1])
    quantized = tfquant.quantize(model, ones, CELLS)
    assert tfquant.calibrate(quantized, ones)["total"].max == pytest.approx(20, rel=1e-2)
    np.testing.assert_array_equal(states_of(model), [[[-1]]])
    np.testing.assert_allclose(quantized(ones[:1]), 0, atol=0.1)


def test_rows_that_fill_no_step_are_dropped():
    model = stateful(L.GRU(2, stateful=True), streams=4)
    assert sqnr(stepwise(tfquant.quantize(model, X[:23]), X[:20], 4), stepwise(model, X[:20], 4)) > 25
    with pytest.raises(TfquantError, match="runs 4 streams, and the data has 3 rows"):
        tfquant.quantize(model, X[:3])


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
def test_a_state_becomes_inputs_and_outputs(suffix, tmp_path):
    stack = L.LSTM(4, stateful=True, return_sequences=True, name="a"), L.GRU(2, stateful=True, name="b")
    model = stateful(*stack, streams=2)
    report = tfquant.export(model, tmp_path / f"model{suffix}", X, batch_size=1)
    assert report.inputs == ["x", "a_state_0", "a_state_1", "b_state"]
    assert report.outputs == ["b", "next_a_state_0", "next_a_state_1", "next_b_state"]
    assert report.gaps["b"].samples == len(X) and not np.any([state.any() for state in states_of(model)])
    assert tfquant.compare(model, report.path, X).sqnr > 90
    np.testing.assert_allclose(tfquant.run(report.path, X, batch_size=2), stepwise(model, X, 2), atol=1e-5)


@pytest.mark.parametrize("suffix", [".onnx", ".tflite"])
@pytest.mark.slow
def test_firmware_can_copy_an_integer_state(suffix, tmp_path):
    model = stateful(L.LSTM(4, stateful=True, name="a"), L.Dense(2))
    quantized = tfquant.quantize(model, X, CELLS)
    report = tfquant.export(quantized, tmp_path / f"model{suffix}", **INT8)
    assert report.interface["a_state_1"]["dtype"] == "int16"
    y = as_firmware(report, X, {"a_state_0": "next_a_state_0", "a_state_1": "next_a_state_1"})
    np.testing.assert_allclose(tfquant.run(report.path, X), y, atol=1e-6)
    assert sqnr(stepwise(quantized, X), y) > 40


def test_compare_follows_the_stream():
    model, ones = accumulator(), np.ones((20, 1, 3), "float32")
    quantized = tfquant.quantize(model, ones, CELLS)
    result = tfquant.compare(model, quantized, ones, np.arange(1.0, 21)[:, None], metric="mse")
    assert result.metric.reference == 0 and result.metric.quantized < 0.01
    np.testing.assert_array_equal(states_of(model), 0)


def with_layer():
    x, h = keras.Input((1, 3), name="x"), keras.Input((4,), name="h")
    y, state = L.GRU(4, return_state=True)(x, initial_state=h)
    return keras.Model([x, h], [L.Dense(2)(y), state])


def with_cell():
    x, h = keras.Input((1, 3), name="x"), keras.Input((4,), name="h")
    y, (state,) = L.GRUCell(4)(L.Flatten()(x), [h])
    return keras.Model([x, h], [L.Dense(2)(y), state])


def by_hand():
    x, h = keras.Input((1, 3), name="x"), keras.Input((4,), name="h")
    state = L.Add()([L.Dense(4)(L.Flatten()(x)), L.Dense(4, kernel_initializer="random_normal")(h)])
    return keras.Model([x, h], [L.Dense(2)(state), state])


def ring_buffer():
    x, h = keras.Input((1, 3), name="x"), keras.Input((2, 4), name="h")
    window = L.Concatenate(axis=1)([h, L.Dense(4)(x)])
    return keras.Model([x, h], [L.Conv1D(2, 3)(window), L.Cropping1D((1, 0))(window)])


@pytest.mark.parametrize("build", [with_layer, with_cell, by_hand, ring_buffer])
def test_a_paired_state_shares_one_grid(build, tmp_path):
    model = as_if_trained(build())
    recipe = PAIRED.with_rules(Rule(layer="cell", activation="int16", optional=True))
    tfquant.quantize(model, X, recipe).save(tmp_path / "model.keras")
    report = tfquant.export(tmp_path / "model.keras", tmp_path / "model.tflite", X, batch_size=1, **INT8)
    y = as_firmware(report, X, {"h": report.outputs[1]})
    assert not report.float_ops and sqnr(fed_back(model, X), y) > 28
    np.testing.assert_allclose(tfquant.run(report.path, X)[0], y, atol=1e-6)


def test_data_may_hold_the_states(tmp_path):
    model, data = as_if_trained(by_hand()), [X, 10 * normal(len(X), 4)]
    report = tfquant.export(tfquant.quantize(model, data, PAIRED), tmp_path / "model.onnx", data)
    assert sqnr(model(data)[1], tfquant.run(report.path, data)[1]) > 25


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ({"hh": 1}, "Did you mean 'h'"),
        ({"h": 2}, "Unknown state output"),
        ({"h": 0}, "Pair it with an output of its own type and shape"),
        (["h"], "states maps inputs to outputs"),
    ],
)
def test_wrong_pairs_are_refused(states, message):
    with pytest.raises(TfquantError, match=message):
        tfquant.quantize(by_hand(), X, Recipe.preset("int8").replace(states=states))


@pytest.mark.parametrize("recipe", ["int8", CELLS])
@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_stateful_model_is_saved(suffix, recipe, tmp_path):
    quantized = tfquant.quantize(stateful(L.LSTM(2, stateful=True), L.Dense(1)), X[:4], recipe)
    quantized.save(tmp_path / f"model{suffix}")
    np.testing.assert_array_equal(
        stepwise(tfquant.load(tmp_path / f"model{suffix}"), X[:3]), stepwise(quantized, X[:3])
    )


class Subclassed(keras.Model):
    """It spells out its batch size, and masks some steps."""

    def __init__(self):
        super().__init__()
        self.masking, self.memory, self.head = L.Masking(), L.GRU(4, stateful=True), L.Dense(2)

    def call(self, x):
        return self.head(keras.ops.reshape(self.memory(self.masking(x)), (2, 2, 2)))


@pytest.mark.filterwarnings("ignore:.*was passed an input with a mask", "ignore:(?s).*exact value")
def test_the_check_of_a_stream_covers_many_steps(tmp_path):
    model, x = Subclassed(), X * (np.arange(len(X)) % 5 > 0)[:, None, None]
    model(0 * x[:2])
    quantized = tfquant.quantize(as_if_trained(model), x)
    report = tfquant.export(quantized, tmp_path / "model.onnx", x)
    measured = sqnr(stepwise(model, x, 2), stepwise(quantized, x, 2))
    assert report.model_sqnrs["output_0"] == pytest.approx(measured, abs=0.5)


def signals(count, steps, seed):
    """Noisy features, and their moving averages over about 5, 20 and 100 steps."""
    x = normal(count, steps, 8, seed=seed)
    averages = [scipy.signal.lfilter([(1 - a**2) ** 0.5], [1, -a], x[..., i]) for i, a in enumerate((0.8, 0.95, 0.99))]
    return x, np.stack(averages, -1) / 2


@pytest.mark.slow
@pytest.mark.parametrize("kind", [L.GRU, L.LSTM])
def test_a_trained_stream_does_not_drift_in_tflite_micro(kind, tmp_path):
    pytest.importorskip("tflite_micro")
    trained = keras.Sequential([keras.Input((100, 8)), kind(32, return_sequences=True), L.Dense(3)])
    trained.compile(keras.optimizers.Adam(0.01), "mse")
    trained.fit(*signals(1600, 100, seed=0), batch_size=16, verbose=0)
    model = keras.Sequential([keras.Input((1, 8), batch_size=16, name="x"), kind(32, stateful=True), L.Dense(3)])
    model.set_weights(trained.get_weights())
    quantized = tfquant.quantize(model, signals(16, 150, seed=1)[0].transpose(1, 0, 2).reshape(-1, 1, 8), "ethos-u")
    path = tfquant.export(quantized, tmp_path / "model.tflite", **INT8).path

    x, y = signals(5, 100, seed=2)[0].reshape(500, 1, 8), []
    session = open_tflite(path.read_bytes())
    interpreter = MicroInterpreter(path.read_bytes(), len(session.outputs))
    states = [np.zeros(state.shape, "int16") for state in session.inputs[1:]]
    for row in x:
        result, *states = interpreter([to_integers(row[None], session.metadata.grids["x"]), *states])
        y.append(from_integers(result, session.metadata.grids[session.outputs[0]]))
    expected = keras.Sequential([keras.Input((500, 8)), *trained.layers])(x.reshape(1, 500, 8))[0]
    figures = list(map(sqnr, np.split(np.asarray(expected), 5), np.split(np.concatenate(y), 5)))
    print(kind.__name__, np.round(figures, 1))
    assert min(figures) > 25 and figures[-1] > figures[0] - 6
