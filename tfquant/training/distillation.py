"""Training a quantized model towards a teacher's outputs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tfquant import _internals
from tfquant.errors import TfquantError, check_choice
from tfquant.loading import as_model
from tfquant.model import Fitting
from tfquant.registry import activation_of, function_name
from tfquant.tasks import Preprocessing, preprocessor_of
from tfquant.tracing import trace

# Keras's own epsilon.
_LEAST_PROBABILITY = 1e-7


def distill(
    quantized: keras.Model, teacher: Any, *, loss: str = "auto", weight: float = 0.9, temperature: float = 2.0
) -> keras.Model:
    """Returns a model to `compile` and `fit`, with or without labels. It trains `quantized` in place.

    >>> trainer = distill(quantized, model)
    >>> trainer.compile("adam")
    >>> trainer.fit(images)

    Args:
        quantized: The student. Save and export this one afterwards.
        teacher: A model with the same inputs and outputs, or its path. It is not trained.
        loss: "kl" compares class distributions and "mse" values. "auto" is "kl" for a softmax output or when
            the model is compiled with a categorical cross-entropy.
        weight: With labels and a compiled loss, the teacher's share of the total.
        temperature: Softens both distributions for "kl".
    """
    check_choice("distillation loss", loss, ("auto", "kl", "mse"))
    if not isinstance(quantized, keras.Model):
        raise TfquantError("distill trains a Keras model in place. Open the file with tfquant.load first.")
    if not 0 <= weight <= 1 or temperature <= 0:
        raise TfquantError(f"weight must be from 0 to 1 and temperature above 0, not {weight} and {temperature}.")
    return _Distillation(quantized, as_model(teacher), loss, weight, temperature)


class _Distillation(Preprocessing, Fitting, keras.Model):
    def __init__(
        self, student: keras.Model, teacher: keras.Model, kind: str, weight: float, temperature: float
    ) -> None:
        super().__init__(name=f"{student.name}_distillation")
        self.student, self.kind, self.weight, self.temperature = student, kind, weight, temperature
        # Inside a function Keras does not see the teacher, so it is neither trained nor saved.
        self.teach = lambda x: teacher(x, training=False)
        self.preprocessor = preprocessor_of(student)
        self.ends_in_softmax = _ends_in_softmax(teacher)
        self.built = True

    def _network(self) -> keras.Model:
        return self.student

    def call(self, x: Any, training: bool | None = None) -> Any:
        # Dropout keeps a model from learning its labels by heart. Without labels it only hides the teacher.
        with _without_dropout(self.student) if self.loss is None else contextlib.nullcontext():
            return self.student(x, training=training)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, sample_weight: Any = None, training: bool = True
    ) -> tf.Tensor:
        targets, outputs = keras.tree.flatten(self.teach(x)), keras.tree.flatten(y_pred)
        if [t.shape[1:] for t in targets] != [o.shape[1:] for o in outputs]:
            raise TfquantError("The teacher's outputs differ in shape from the student's. Use a matching teacher.")
        imitation = (
            tf.add_n(list(map(self._distance, targets, outputs))) / self.distribute_strategy.num_replicas_in_sync
        )
        penalty = sum(tf.reduce_sum(loss) for loss in self.losses) / self.distribute_strategy.num_replicas_in_sync
        if y is None or self.loss is None:
            return imitation + penalty
        supervised = super().compute_loss(x, y, y_pred, sample_weight, training)
        return self.weight * (imitation + penalty) + (1 - self.weight) * supervised

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> dict[str, Any]:
        return self.get_metrics_result() if y is None else super().compute_metrics(x, y, y_pred, sample_weight)

    def get_metrics_result(self) -> dict[str, Any]:
        # Without labels the compiled metrics are never built, and have no result.
        results = ((metric.name, metric.result()) for metric in self.metrics if getattr(metric, "built", True))
        return {k: v for name, got in results for k, v in (got if isinstance(got, dict) else {name: got}).items()}

    def _distance(self, target: tf.Tensor, output: tf.Tensor) -> tf.Tensor:
        classifies = self.ends_in_softmax or "categorical" in str(getattr(self.loss, "name", self.loss)).lower()
        if self.kind == "mse" or (self.kind == "auto" and not classifies):
            return tf.reduce_mean(tf.square(tf.cast(output, tf.float32) - tf.cast(target, tf.float32)))
        wanted, actual = (tf.nn.log_softmax(_logits(y) / self.temperature) for y in (target, output))
        # The square keeps the gradient's size the same at any temperature.
        return self.temperature**2 * tf.reduce_mean(tf.reduce_sum(tf.exp(wanted) * (wanted - actual), -1))


@contextlib.contextmanager
def _without_dropout(model: keras.Model) -> Iterator[None]:
    rates = {layer: layer.rate for layer in _internals.all_layers(model) if isinstance(layer, keras.layers.Dropout)}
    for layer in rates:
        layer.rate = 0.0
    try:
        yield
    finally:
        for layer, rate in rates.items():
            layer.rate = rate


def _ends_in_softmax(model: keras.Model) -> bool:
    if not _internals.functional_of(model):
        return False
    graph = trace(model)
    last = [node.layer for node in graph.nodes if not set(node.outputs).isdisjoint(graph.flat_outputs)]
    return all("softmax" in (activation_of(x), function_name(getattr(x, "activation", None))) for x in last)


def _logits(output: tf.Tensor) -> tf.Tensor:
    """Probabilities are known by their values, since Keras remembers their logits only straight after a softmax."""
    logits = _internals.logits_of(output)
    values = tf.cast(output if logits is None else logits, tf.float32)
    if logits is None:
        # Rounding may have taken much of the sum.
        sums_to_one = tf.reduce_all(tf.abs(tf.reduce_sum(values, -1) - 1) < 0.25) | (values.shape[-1] == 1)
        are_probabilities = sums_to_one & tf.reduce_all((values >= 0) & (values <= 1))
        logarithms = tf.math.log(tf.abs(values) + _LEAST_PROBABILITY)
        logarithms -= tf.math.log(tf.abs(1 - values) + _LEAST_PROBABILITY) if values.shape[-1] == 1 else 0
        values = tf.where(are_probabilities, logarithms, values)
    # One output is the second of two classes.
    return tf.pad(values, [[0, 0]] * (values.shape.rank - 1) + [[1, 0]]) if values.shape[-1] == 1 else values
