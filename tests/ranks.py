"""Running a test's function on several ranks, forked from one warm process."""

import importlib

from plait.launch.launcher import run_ranks


def run_on_ranks(function, world_size, *arguments, deadline=180):
    """Call a module-level function with JSON arguments on each rank of a gloo group; return its JSON results."""
    call = {"module": function.__module__, "function": function.__name__, "arguments": arguments}
    return run_ranks(_call, world_size, call, deadline=deadline)


def _call(call):
    return getattr(importlib.import_module(call["module"]), call["function"])(*call["arguments"])
