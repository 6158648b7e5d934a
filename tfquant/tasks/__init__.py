"""Models that come with a preprocessor, and perhaps generate text, as KerasHub's tasks do."""

from tfquant.tasks.preprocessing import Preprocessing, preprocessed, preprocessor_of
from tfquant.tasks.task import as_task
