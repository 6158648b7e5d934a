"""Data for models that come with a preprocessor, as KerasHub's tasks do."""

from tfquant.tasks.preprocessing import Preprocessing, preprocessed, preprocessor_of
