"""What each layer becomes, where the accuracy went, and how many bits each layer needs."""

from tfquant.analysis.comparison import compare
from tfquant.analysis.inspection import inspect
from tfquant.analysis.searching import search
