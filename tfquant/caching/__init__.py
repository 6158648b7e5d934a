"""Rewrites of a traced sequence model: what its blocks share is computed once, and attention gets a key-value cache."""

from tfquant.caching.cache import Cached, Decoder, Fuser, with_cache
from tfquant.caching.sharing import with_shared_tables
