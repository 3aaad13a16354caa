"""Devices, settings, operations, the planner and the executors."""

from tpuapps.backends import Device
from tpuapps.backends.hardware import cores, host_memory
from tpuapps.core.errors import DeviceError, MemoryLimitError, UnsupportedError
from tpuapps.runtime.compiled import jit
from tpuapps.runtime.configuration import config, configure, settings
from tpuapps.runtime.copying import copy_into
from tpuapps.runtime.devices import current_target
from tpuapps.runtime.executors.pool import TaskGroup, fork_join
from tpuapps.runtime.mapping import map_batches
from tpuapps.runtime.operation import Operation, fall_back, operations
from tpuapps.runtime.planning.plans import Plan, explain, explainable
from tpuapps.runtime.planning.targets import Target
from tpuapps.runtime.planning.work import Work
from tpuapps.runtime.report.profiling import Profile, profile
from tpuapps.runtime.strategy import HostStrategy, Outputs, Strategy
from tpuapps.runtime.tiling.pieces import (
    Budget,
    Piece,
    Tile,
    aligned_spans,
    as_source,
    assemble,
    bucket,
    format_bytes,
    like_inputs,
    spans,
)
from tpuapps.runtime.tiling.resident import Residents
from tpuapps.runtime.transforms import embedding  # noqa: F401 (it serves `core.tapes`)
from tpuapps.runtime.transforms.custom import checkpoint, closure_convert, custom_vjp
from tpuapps.runtime.transforms.functions import grad, value_and_grad, vjp, vmap

__all__ = [
    "Budget",
    "Device",
    "DeviceError",
    "HostStrategy",
    "MemoryLimitError",
    "Operation",
    "Outputs",
    "Piece",
    "Plan",
    "Profile",
    "Residents",
    "Strategy",
    "Target",
    "TaskGroup",
    "Tile",
    "UnsupportedError",
    "Work",
    "aligned_spans",
    "as_source",
    "assemble",
    "bucket",
    "checkpoint",
    "closure_convert",
    "config",
    "configure",
    "copy_into",
    "cores",
    "current_target",
    "custom_vjp",
    "explain",
    "explainable",
    "fall_back",
    "fork_join",
    "format_bytes",
    "grad",
    "host_memory",
    "jit",
    "like_inputs",
    "map_batches",
    "operations",
    "profile",
    "settings",
    "spans",
    "value_and_grad",
    "vjp",
    "vmap",
]
