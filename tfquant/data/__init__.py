"""Every accepted kind of data as one stream of batches."""

from tfquant.data.batches import Batch, batches, generated_batch, input_names
from tfquant.data.files import read_data
from tfquant.data.sources import Data, Nested, is_array, peek
