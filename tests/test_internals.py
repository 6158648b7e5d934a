"""Pins what tfquant assumes about the undocumented parts of Keras and TensorFlow.

The hooks into `tf_keras` and tfmot are pinned by tests/loading, which opens their real files.
"""

import keras
import numpy as np
import tensorflow as tf
from keras import layers as L

from tfquant import _internals


def test_a_layers_own_variables_and_sublayers():
    inner = L.BatchNormalization()
    outer = L.TimeDistributed(inner)
    outer(np.zeros((1, 2, 3)))
    assert [v.name for v in _internals.own_variables(inner)] == ["gamma", "beta", "moving_mean", "moving_variance"]
    assert (_internals.own_variables(outer), _internals.sublayers(outer)) == ([], [inner])
    assert _internals.all_layers(outer) == [outer, inner]
    assert not _internals.autocasts(inner.gamma)


def test_a_filled_layer_computes_the_same_without_its_history():
    dense = L.Dense(2, name="dense")
    y = dense(keras.Input((3,)))
    copy = _internals.blank_layer(dense)
    _internals.fill_layer(copy, dense, lambda value: value)
    np.testing.assert_array_equal(copy(np.ones((1, 3))), dense(np.ones((1, 3))))
    assert (copy.name, copy.weights) == ("dense", dense.weights)
    assert copy(keras.Input((3,))) is copy.output is not y


def test_the_calls_of_a_functional_model():
    x, dense = keras.Input((3,)), L.Dense(3)
    hidden = dense(x)
    model = keras.Model({"x": x}, [hidden + x])
    (first, args, _, outputs), (add, *_) = _internals.calls_of(_internals.functional_of(model))
    assert first is dense and args[0] is x and outputs[0] is hidden
    assert _internals.origin(hidden)[0] is dense and _internals.origin(hidden)[1][0] is x
    assert _internals.interface_of(model)[0]["x"] is x
    assert _internals.operation_classes()["Add"] is type(add)
    assert type(model) is _internals.Functional
    assert _internals.functional_of(dense) is None


def test_a_graph_converts_to_tflite():
    from ai_edge_litert.interpreter import Interpreter

    graph_def, (x,), outputs = _internals.frozen_graph(tf.function(tf.exp).get_concrete_function(tf.TensorSpec([2])))
    interpreter = Interpreter(
        model_content=_internals.tflite_from_graph(graph_def, [tf.TensorSpec([2], name=x)], outputs)
    )
    assert [list(port["shape"]) for port in interpreter.get_output_details()] == [[2]]


def test_a_wrapper_can_stand_first_in_a_sequential_model():
    wrapper = L.Identity()
    _internals.pass_on_input_shape(L.Dense(2, input_shape=(3,)), wrapper)
    assert _internals.functional_of(keras.Sequential([wrapper])).inputs[0].shape == (None, 3)


def test_attention_resolves_its_axes():
    layer, x = L.MultiHeadAttention(1, 2), keras.Input((4, 4, 2))
    layer(x, x)
    assert _internals.attention_settings(layer)["attention_axes"] == (1, 2)


def test_logits_and_masks_travel_on_tensors():
    logits, stand_in = tf.constant([[0.0, 2.0]]), tf.constant([[0.0, 1.0]])
    _internals.set_logits(stand_in, _internals.logits_of(keras.activations.softmax(logits)))
    loss = keras.losses.sparse_categorical_crossentropy(np.array([0]), stand_in)
    np.testing.assert_allclose(loss, np.log(1 + np.exp(2)), rtol=1e-6)

    steps = tf.constant([[[1.0], [5.0]]])
    _internals.set_mask(steps, _internals.get_mask(L.Masking(5)(steps)))
    assert float(L.GlobalAveragePooling1D()(steps)[0, 0]) == 1


def test_a_substitution_replaces_reads_and_lets_updates_through():
    norm = L.BatchNormalization(momentum=0.0, epsilon=0.0)
    norm.build((None, 1))
    with _internals.Substitution([(norm.gamma, tf.constant([3.0]))]):
        y = norm(tf.constant([[1.0], [3.0]]), training=True)
    np.testing.assert_allclose(y, [[-3], [3]])
    assert (norm.gamma.numpy(), norm.moving_mean.numpy()) == (1, 2)


def test_traced_functions_are_called_and_frozen():
    weight = tf.Variable(3.0)
    function = tf.function(lambda x: x * weight).get_concrete_function(tf.TensorSpec(()))
    assert float(_internals.call_traced(function, [tf.constant(2.0)])) == 6
    graph_def, inputs, outputs = _internals.frozen_graph(function)
    assert {node.op for node in graph_def.node} <= {"Placeholder", "Const", "Mul", "Identity", "NoOp"}
    assert (inputs, len(outputs)) == (["x:0"], 1)


def test_an_open_tape_is_seen():
    assert not _internals.may_need_gradient()
    with tf.GradientTape():
        assert _internals.may_need_gradient()


def test_a_scratch_graph_captures_eager_tensors():
    table = tf.zeros((32, 32))
    with _internals.scratch_graph().as_default() as graph:
        y = tf.identity(table)
    ((outer, inner),) = graph.captures
    assert outer is table and inner is y.op.inputs[0]


def test_a_substitute_takes_an_operations_place_while_tracing():
    @tf.function
    def function(x):
        with _internals.substituting({"Neg": lambda op: -(op.inputs[0] * 10), "Abs": lambda op: None}):
            changed = tf.abs(tf.negative(x))
        return changed, tf.negative(x)

    assert [float(y) for y in function(tf.constant(2.0))] == [20, -2]


def test_the_base_that_makes_a_loop_draw_dropout_masks_once():
    assert _internals.DropoutRNNCell.__name__ == "DropoutRNNCell"


def test_a_variable_is_read_while_tracing_and_a_schedule_is_found():
    variable, seen = keras.Variable(2.0), []
    tf.function(lambda: seen.append(_internals.current_value(variable)))()
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    optimizer = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(schedule))
    assert seen == [2] and _internals.learning_rate_schedule(optimizer) is schedule


def test_a_built_layer_takes_another_sublayer():
    layer, other = keras.layers.TimeDistributed(keras.layers.Dense(2)), keras.layers.Dense(2)
    layer.build((None, 1, 3))
    other.build((None, 3))
    _internals.replace_sublayer(layer, "layer", other)
    assert layer.layer is other and list(map(id, layer.weights)) == list(map(id, other.weights))
