"""A model as a flat list of layer calls, what is known about them, and the base of every target."""

from tfquant.graph.annotation import Annotations, annotate
from tfquant.graph.graph import Graph, Node, Note, Tensor, is_float
from tfquant.graph.record import Check, Record, fingerprint_of, quantizers_in, read_record, store_record, write_record
