"""Tools and calls in OpenAI's present form, which is what servers hand to a template."""

import reprlib
from typing import Any

from plait.data.rows import FLAGS, Fields, RowError, decoded, is_filled

_ARGUMENTS = ("arguments", "parameters", "args", "input")  # OpenAI's name, Llama's, LangChain's and Anthropic's.


def as_tool(tool: Fields) -> Fields:
    if "function" not in tool and "name" in tool:
        tool = _wrapped({"parameters" if it == "input_schema" else it: tool[it] for it in tool if it != "type"})
    # Schemas differ from tool to tool, so a table often holds each as JSON text.
    if isinstance(function := tool.get("function"), dict) and isinstance(function.get("parameters"), str):
        return tool | {"function": function | {"parameters": decoded(function["parameters"])}}
    return tool


def as_call(given: Any) -> tuple[Fields, str | None] | None:
    """The call, and its arguments if they came as JSON text. None for the blank that a table has for no call."""
    if not isinstance(call := decoded(given), dict):
        if call in (None, "null"):
            return None
        raise _no_call(given)
    if not isinstance(call.get("function"), dict):
        outer = {key: call[key] for key in ("id", *FLAGS) if key in call}
        call = outer | _wrapped({key: it for key, it in call.items() if key not in outer and key != "type"})
    call, function = dict(call), dict(call["function"])
    if not any(map(is_filled, function.values())):
        return None
    if not (isinstance(function.get("name"), str) and function["name"].strip()):
        raise _no_call(given)
    if (text := function.get("arguments")) is None:
        held = (it.pop(key) for it in (function, call) for key in _ARGUMENTS if it.get(key) is not None)
        if (text := next(held, None)) is not None or "arguments" in function:
            function["arguments"] = {} if text is None else text
    # OpenAI's format holds the arguments as JSON text. Most templates expect an object, and would quote that again.
    if isinstance(text, str) and isinstance(arguments := decoded(text.strip() or "{}"), dict):
        function["arguments"] = arguments
    return call | {"function": function}, text if isinstance(text, str) and text.strip() else None


def _no_call(given: Any) -> RowError:
    return RowError(f"a tool call must be an object with a name and arguments, not {reprlib.repr(given)}")


def _wrapped(function: Fields) -> Fields:
    return {"type": "function", "function": function}
