"""Fewer channels: the one way to lower a model's RAM."""

from tfquant.pruning.api import prune

__all__ = ["prune"]
