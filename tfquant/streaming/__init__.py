"""State from one call of a model to the next, in a stateful layer's variables or in paired inputs and outputs."""

from tfquant.streaming.carry import Carry, Function, Links, carried, state_variables
from tfquant.streaming.steps import steps_of, whole_steps
