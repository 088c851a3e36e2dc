"""Read a Pyro model into sites and dataflow. This is the only package that touches Pyro's private fields."""

from .binding import Bound
from .graph import Node, Replay, Value, ancestors, connected, inputs_of
from .program import Program, Unit
from .recording import record
from .rolling import rolled
from .run import Call, Reading
from .scope import default_dtype, isolated
from .shapes import broadcast_shape, compact, without_repeats
from .sites import MOST_STATES, Parameter, Plate, Role, Site
from .timeline import Strand, Timeline, Variable

__all__ = [
    "MOST_STATES",
    "Bound",
    "Call",
    "Node",
    "Parameter",
    "Plate",
    "Program",
    "Reading",
    "Replay",
    "Role",
    "Site",
    "Strand",
    "Timeline",
    "Unit",
    "Value",
    "Variable",
    "ancestors",
    "broadcast_shape",
    "compact",
    "connected",
    "default_dtype",
    "inputs_of",
    "isolated",
    "record",
    "rolled",
    "without_repeats",
]
