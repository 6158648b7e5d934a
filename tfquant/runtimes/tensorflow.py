"""Running a frozen graph in TensorFlow."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfquant.graph.graph_def import GraphDef, imported, session_for, tensor_name
from tfquant.quiet import native_logs_off
from tfquant.runtimes.session import Metadata, Session


def open_graph(
    graph_def: GraphDef, inputs: list[keras.KerasTensor], outputs: Sequence[str], metadata: Metadata
) -> Session:
    """The `inputs` and `outputs` have the names of nodes, or "node:1" for a later output."""
    session = session_for(imported(graph_def))
    fetches = {name: tensor_name(name) for name in outputs}

    def call(feed: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        with native_logs_off():  # The first run announces its optimizers.
            return session.run(fetches, {tensor_name(name): x for name, x in feed.items()})

    return Session(f"TensorFlow {tf.__version__}", call, inputs, list(outputs), metadata)
