"""Every accepted kind of data as one stream of batches."""

from tfquant.data.batches import Batch, batches, generated_batch
from tfquant.data.columns import Columns
from tfquant.data.conforming import input_names, named_inputs
from tfquant.data.files import read_data, read_labels
from tfquant.data.sampling import Sample
from tfquant.data.sources import Data, Nested, is_array, peek
from tfquant.data.tables import TableOptions
