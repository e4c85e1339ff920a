"""A fast path around `apply_chat_template`, which spends most of its time outside the template.

That call copies messages into plain types and renames their reasoning, which messages.py has done already.
"""

from collections.abc import Callable
from types import BuiltinMethodType
from typing import Any

_PROBE = [{"role": role, "content": " a\n"} for role in ("user", "assistant", "user")]
_DICT_ATTRIBUTES = frozenset(dir(dict))
_HARMLESS = frozenset(("split", "strip", "lstrip", "rstrip", "startswith", "endswith", "replace"))  # Of a string.


def direct_rendering(tokenizer: Any, tools: list[Any] | None) -> Callable[..., str] | None:
    """A function that renders a chat in transformers' Jinja sandbox, or None.

    It rests on a private function of transformers, so it is used only if it renders a probe as `apply_chat_template`
    does. `tools` chooses the template, as a model may have another for chats with tools.
    """
    try:
        from transformers.utils.chat_template_utils import _compile_jinja_template

        source = tokenizer.get_chat_template(tools=tools)
        sandbox = _compile_jinja_template(source).environment.overlay()
        sandbox.is_safe_attribute = _asked_once(sandbox.is_safe_attribute)
        sandbox.getattr, sandbox.call = _with_quick_keys(sandbox), _with_quick_string_methods(sandbox.call)
        template = sandbox.from_string(source)
        known = {**template.globals, "documents": None, **tokenizer.special_tokens_map}
        template.globals = {}  # Each rendering would copy them, and list their names.

        def render(options: dict[str, Any], **variables: Any) -> str:
            context = template.new_context({**known, **options, **variables}, shared=True)
            return "".join(template.root_render_func(context))

        expected = tokenizer.apply_chat_template(_PROBE, tools, add_generation_prompt=True, tokenize=False)
        return render if render({}, messages=_PROBE, tools=tools, add_generation_prompt=True) == expected else None
    except Exception:  # If the template is at fault, the usual way will say so.
        return None


def _asked_once(is_safe: Callable[[Any, str, Any], bool]) -> Callable[[Any, str, Any], bool]:
    """Cache the sandbox's slow check of an attribute, which depends only on its name and its owner's type."""
    verdicts: dict[tuple[type, str], bool] = {}

    def remembered(owner: Any, name: str, value: Any) -> bool:
        if (key := (type(owner), name)) not in verdicts:
            verdicts[key] = is_safe(owner, name, value)
        return verdicts[key]

    return remembered


def _with_quick_keys(sandbox: Any) -> Callable[[Any, str], Any]:
    """For `message.role` the sandbox tries the attribute first, and reaches the key only by a slow exception."""
    checked, undefined = sandbox.getattr, sandbox.undefined

    def get(owner: Any, name: str) -> Any:
        if type(owner) is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else undefined(obj=owner, name=name)
        return getattr(owner, name) if type(owner) is str and name in _HARMLESS else checked(owner, name)

    return get


def _with_quick_string_methods(checked: Callable[..., Any]) -> Callable[..., Any]:
    def call(context: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        is_harmless = type(function) is BuiltinMethodType and function.__name__ in _HARMLESS
        if is_harmless and type(function.__self__) is str and keywords.keys() <= {"_loop_vars", "_block_vars"}:
            return function(*arguments)
        return checked(context, function, *arguments, **keywords)

    return call
