"""Text from a quantized language model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfquant.caching.cache import Uncacheable
from tfquant.errors import TfquantError, warn
from tfquant.model.stepping import Stepper

Tokens = dict[str, np.ndarray]


def complete(
    model: keras.Model, sampler: Callable[..., tf.Tensor], inputs: Mapping[str, Any], stops: Sequence[int] | None
) -> Tokens:
    """Fills in the padding of a batch of prompts. Returns the tokens, and a mask that ends at the first stop."""
    if "contrastive" in type(sampler).__name__.lower():
        raise TfquantError("Contrastive search needs hidden states. Compile with another sampler.")
    ids, mask = _names(inputs)
    specs = {name: spec for name, spec in model.input.items() if name in inputs}
    others = {name: tf.cast(inputs[name], spec.dtype) for name, spec in specs.items() if name not in (ids, mask)}
    is_prompt = np.asarray(inputs[mask], bool)

    start = int(is_prompt.sum(1).min())
    # A beam search runs each row several times.
    others = {name: tf.repeat(x, getattr(sampler, "num_beams", 1), 0) for name, x in others.items()}
    try:
        stepper: Stepper | None = Stepper(model, [ids, mask], others)
    except Uncacheable as error:
        warn(f"{model.name!r} reads the whole text again for each token, since {error}.")
        stepper = None

    def next_logits(tokens: tf.Tensor, cache: Any, index: tf.Tensor) -> tuple[tf.Tensor, None, Any]:
        if stepper:
            logits, cache = stepper(tokens, list(cache), tf.where(index > start, index - 1, 0), index)
            return logits, None, cache
        visible = tf.broadcast_to(tf.range(tf.shape(tokens)[1]) < index, tf.shape(tokens))
        logits = model({**others, ids: tokens, mask: tf.cast(visible, specs[mask].dtype)}, training=False)
        return logits[:, index - 1], None, cache

    @tf.function(autograph=False)
    def sample(prompt: tf.Tensor) -> tf.Tensor:
        cache = stepper.empty_cache(*is_prompt.shape) if stepper else None
        return sampler(next_logits, prompt, cache, start, is_prompt, stop_token_ids=stops)

    prompt = tf.cast(inputs[ids], specs[ids].dtype)
    tokens = sample.get_concrete_function(prompt)(prompt).numpy()
    is_stop = np.isin(tokens, list(stops or ())) & ~is_prompt
    return {ids: tokens, mask: np.cumsum(is_stop, 1) - is_stop == 0}


def without_prompt(outputs: Tokens, inputs: Mapping[str, Any]) -> Tokens:
    """Moves each row's new tokens to its start, and masks the prompt."""
    ids, mask = _names(inputs)
    is_prompt = np.asarray(inputs[mask], bool)
    order = np.argsort(is_prompt, axis=1, kind="stable")
    parts = {ids: outputs[ids], mask: outputs[mask] & ~is_prompt}
    return {name: np.take_along_axis(values, order, 1) for name, values in parts.items()}


def _names(inputs: Mapping[str, Any]) -> tuple[str, str]:
    prefix = "decoder_" if "decoder_token_ids" in inputs else ""
    if not {f"{prefix}token_ids", f"{prefix}padding_mask"} <= set(inputs):
        raise TfquantError(f"Without a preprocessor, generate takes token_ids and a padding_mask, not {list(inputs)}.")
    return f"{prefix}token_ids", f"{prefix}padding_mask"
