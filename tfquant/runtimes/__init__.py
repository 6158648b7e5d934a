"""Running exported files. Each runtime opens a file as a `Session`."""

from tfquant.runtimes.api import run
