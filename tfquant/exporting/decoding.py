"""Running files that have a cache as the model runs, so that they can be checked against it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tfquant import _internals
from tfquant.caching.cache import IDS, MASK
from tfquant.data import Batch
from tfquant.errors import TfquantError
from tfquant.exporting.source import Source
from tfquant.exporting.verification import Reference
from tfquant.metrics import Gap
from tfquant.runtimes.session import Metadata, Session
from tfquant.streaming import Carry, Function

# Tokens that are decoded one at a time. The first reads a padded cache, and the others that and a grown one.
_STEPS = 4
# In dB. Float32 alone leaves more, whatever the order of its sums.
_UNCHANGED = 80


class Decoding(NamedTuple):
    """`ids` and `mask` are the places of those inputs among the model's."""

    ids: int
    mask: int | None

    def counts(self, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """How many tokens of each row are compared. Every other row ends early, so that the prompts need padding."""
        rows, length = inputs[self.ids].shape
        real = np.full(rows, length) if self.mask is None else np.count_nonzero(inputs[self.mask], 1)
        return np.maximum(real - np.arange(rows) % 2 * (real // 3), 1)

    def reference(self, source: Source, whole: Reference) -> Reference:
        """What the `driver` is checked against."""
        layers = (layer for node in source.graph.nodes for layer in _internals.all_layers(node.layer))
        batches = self._prepared(whole.batches, any(getattr(layer, "mask_zero", False) for layer in layers))
        return Reference(self._compared(whole.function), batches, variants=list(map(self._compared, whole.variants)))

    def _prepared(self, batches: Iterable[Batch], mask_zero: bool) -> Iterator[Batch]:
        """With each row's tokens at its start. If the id 0 means padding, another stands in for it."""
        for batch in batches:
            inputs = list(batch.inputs)
            if self.mask is not None:
                order = np.argsort(inputs[self.mask] == 0, axis=1, kind="stable")
                for place in self.ids, self.mask:
                    inputs[place] = np.take_along_axis(inputs[place], order, 1)
                inputs[self.mask][:, 0] = 1
            if mask_zero:
                inputs[self.ids] = np.maximum(inputs[self.ids], 1)
            yield Batch(inputs)

    def _compared(self, function: Function) -> Function:
        """The model's function, with zeros for the tokens that are not compared."""

        def run(inputs: list[np.ndarray]) -> list[np.ndarray]:
            outputs = list(map(np.array, function(inputs)))
            for y in outputs:
                y[np.arange(y.shape[1]) >= self.counts(inputs)[:, None]] = 0
            return outputs

        return run

    def check_causal(self, source: Source) -> None:
        """Raises if a token's output changes with a later token."""
        inputs = [np.array(x[:1]) for x in source.sample]
        length = min(inputs[self.ids].shape[1], 2 * _STEPS)
        inputs[self.ids] = 1 + 0 * inputs[self.ids][:, :length]
        if self.mask is not None:
            inputs[self.mask] = np.ones_like(inputs[self.mask][:, :length])
        before = source.run(inputs)
        inputs[self.ids] = np.where(np.arange(length) < length - 1, inputs[self.ids], 0)
        for old, new in zip(before, source.run(inputs), strict=True):
            if Gap.of(old[:, :-1], new[:, :-1]).sqnr < _UNCHANGED:
                raise TfquantError(
                    f"{source.graph.name!r} is not causal: a token's output depends on later tokens. Export it "
                    "without a cache."
                )

    def driver(self, source: Source, decoder: Session, encoder: Session | None) -> Session:
        """It reads a batch of prompts that is padded on the right, and then one token after another."""
        names, count = source.input_names, len(source.output_names)

        def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
            ids, counts = feed[names[self.ids]].astype(np.int64), self.counts([feed[name] for name in names])
            steps, rows = min(_STEPS, counts.min() - 1), np.arange(len(ids))
            prompts = counts - steps
            given = feed | dict(encoder.call({name: feed[name] for name in encoder.input_names}) if encoder else {})
            for past in (decoder.stored_inputs[place] for place in decoder.links):
                given[past.name] = np.zeros((len(ids), past.shape[1], 0, past.shape[3]), past.dtype)
            carry = Carry(decoder.run, decoder.links)

            def read(tokens: np.ndarray, mask: np.ndarray) -> list[np.ndarray]:
                known = given | {IDS: tokens, MASK: mask.astype(np.int64)}
                return carry([known[name] for name in decoder.input_names])[:count]

            mask = np.arange(prompts.max()) < prompts[:, None]
            outputs = []
            for first in read(ids[:, : prompts.max()], mask):
                outputs.append(np.zeros((*ids.shape, *first.shape[2:]), first.dtype))
                for row, prompt in enumerate(prompts):
                    outputs[-1][row, :prompt] = first[row, :prompt]
            for step in range(steps):
                mask = np.pad(mask, [(0, 0), (0, 1)], constant_values=True)
                for y, new in zip(outputs, read(ids[rows, prompts + step, None], mask), strict=True):
                    y[rows, prompts + step] = new[:, 0]
            return dict(zip(decoder.outputs, outputs, strict=False))

        inputs = [type(x)(x.shape, x.dtype, name=name) for x, name in zip(source.graph.flat_inputs, names, strict=True)]
        return Session(decoder.runtime, call, inputs, decoder.outputs[:count], Metadata())
