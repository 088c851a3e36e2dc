"""Move a plan's passes over the rows to the device that the user's tensors are on."""

import copy
from dataclasses import replace

import torch

from ..posteriors.device import DeviceDesign
from ..posteriors.rows import Rows
from .plan import Part, Plan


def on_device(plan: Plan, device: torch.device | None) -> Plan:
    """The plan with the kernel for independent rows replaced. Other engines, and the M-step, stay on the host."""
    return plan if device is None else replace(plan, parts=[_moved(part, device) for part in plan.parts])


def _moved(part: Part, device: torch.device) -> Part:
    if not isinstance(part.engine, Rows):
        return part
    engine = copy.copy(part.engine)
    engine.design = DeviceDesign(part.engine.design, device)  # type: ignore[assignment]
    return replace(part, engine=engine)
