"""From a model to a file for a runtime, checked in that runtime."""

from tfquant.exporting.api import export
from tfquant.exporting.dumping import dump
