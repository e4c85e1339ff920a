"""A model's config.json as transformers resolves it, and the refusal of what the decoder cannot honour."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields
from importlib.metadata import version
from pathlib import Path
from types import NoneType
from typing import TYPE_CHECKING, Any, get_args

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, PydanticUserError, TypeAdapter, ValidationError

from plait.data.cache import cache_root, digest_of, digest_of_file
from plait.errors import PlaitError
from plait.model import wrappers

# Keys that would change any family's computation, with the values for which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "per_layer_config": ({},),
    "dual_chunk_attention_config": (),
}
_HONOURED = {"gemma4_text": ("per_layer_config",)}  # Those that a family reads itself.
# Keys that change no computation, so that any value will do. So are those that all of transformers' configs have.
_UNREAD = (
    "torch_dtype",
    "use_cache",
    "pretraining_tp",
    "bos_token_id",
    "eos_token_id",
    "num_labels",
    "use_return_dict",
)
# Models that were published with their own code, which transformers has since adopted under the same class's name.
_ADOPTED = {"deepseek_v3": "DeepseekV3ForCausalLM", "kimi_k2": "DeepseekV3ForCausalLM", "phi3": "Phi3ForCausalLM"}
_NO_CACHE = OSError, RuntimeError  # The second is for a user with no home folder.


class Unsupported(Exception):
    """Its argument names the setting."""


class Config(BaseModel):
    """The keys that all families share are checked here. Any other is an attribute too."""

    model_config = ConfigDict(frozen=True, extra="allow")

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: int = Field(0, gt=0)  # A family that has only experts may lack it.
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, multiple_of=2)
    max_position_embeddings: PositiveInt
    rms_norm_eps: float
    initializer_range: float
    attention_dropout: float = Field(ge=0, lt=1)
    sliding_window: int | None = None
    tie_word_embeddings: bool
    pad_token_id: int | None

    if TYPE_CHECKING:

        def __getattr__(self, key: str) -> Any: ...

    def require(self, **allowed: tuple[Any, ...]) -> None:
        """Refuse the model unless each key is absent, null or one of its allowed values."""
        _require(dict(self), allowed)

    def of_layer(self, layer: int, *keys: str) -> "Config":
        """With what `per_layer_config` changes in that layer, which may be only those `keys`."""
        changes = {int(number): it for number, it in (self.per_layer_config or {}).items()}.get(layer, {})
        if others := changes.keys() - keys:
            raise Unsupported(f"{min(others)} in per_layer_config")
        return Config.model_validate(dict(self) | changes)

    def window(self, layer: int) -> int | None:
        """By `layer_types`: how many tokens a token sees in that layer, itself included. None for all."""
        kinds, layers, window = self.layer_types, self.num_hidden_layers, self.sliding_window
        windows = {"full_attention": None} | ({"sliding_attention": window} if window else {})
        if len(kinds) != layers or kinds[layer] not in windows:
            raise Unsupported(f"layer_types = {kinds!r} with {layers} layers and window {window}")
        return windows[kinds[layer]]


def resolve(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The file's keys with transformers' defaults filled in, and old spellings changed to today's. Plain JSON.

    Of a vision model, they are its text model's. `source_type` is the file's own `model_type`.

    Importing transformers takes seconds. So ranks are handed the result, and it is cached for restarts and for
    torchrun's ranks, each of which comes this way.
    """
    own_class = (stored.get("auto_map") or {}).get("AutoModelForCausalLM")
    if own_class and str(own_class).rpartition(".")[2] != _ADOPTED.get(stored["model_type"]):
        raise Unsupported("auto_map, which asks for the model's own code")
    code = [digest_of_file(Path(file)) for file in (__file__, wrappers.__file__)]
    name = f"configs/{digest_of([stored, version('transformers'), code])}.json"
    with suppress(*_NO_CACHE, TypeError, ValueError):
        digest, resolved = json.loads((cache_root() / name).read_bytes())
        if digest == digest_of(resolved):  # So a damaged file is made again, and writers need no lock.
            return dict(resolved)
    text = wrappers.text_config(stored)
    honoured = _HONOURED.get(text["model_type"], ())
    _require(text, {key: values for key, values in _NEUTRAL.items() if key not in honoured})
    resolved = _as_transformers_has_it(text) | {"source_type": stored["model_type"]}
    if resolved.get("head_dim") is None:  # Some families leave this one to their model's code.
        resolved["head_dim"] = resolved["hidden_size"] // resolved["num_attention_heads"]
    resolved["attention_dropout"] = resolved.get("attention_dropout") or 0.0
    with suppress(*_NO_CACHE):
        (path := cache_root() / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps([digest_of(resolved), resolved]))
    return resolved


def _as_transformers_has_it(stored: Mapping[str, Any]) -> dict[str, Any]:
    """This does the work of the class's constructor without its checks, which refuse much that the decoder can train.

    They want heads that divide the hidden size, for one, and a `factor` for yarn, which its own code does without.
    """
    from transformers import CONFIG_MAPPING, PreTrainedConfig

    kind = CONFIG_MAPPING[stored["model_type"]]
    unread = {*_UNREAD, *(field.name for field in fields(PreTrainedConfig))}
    given = {key: it for key, it in stored.items() if key not in unread}
    config, others = kind.__new__(kind), _without_nulls(given)
    for field in fields(kind):
        is_null = field.name in given and field.name not in others
        # A null size is for the class to work out from the others. Any other null that it forbids takes the default.
        stays_null = is_null and (NoneType in get_args(field.type) or field.type is int)
        value = others.pop(field.name, None if stays_null else field.default)
        value = _typed(field.name, value, field.type) if field.name in given else value
        vars(config)[kind.attribute_map.get(field.name, field.name)] = value
    logging.disable(logging.ERROR)  # transformers' remarks are about its own classes.
    try:
        config.__post_init__(**others)
        config.standardize_rope_params()  # Again, as its models do: only now does it see keys beside the rope's own.
        resolved = dict(json.loads(config.to_json_string(use_diff=False)))
        return resolved | {alias: resolved[key] for alias, key in kind.attribute_map.items() if key in resolved}
    except Exception as error:  # Each class raises whatever it likes.
        raise ValueError(" ".join(str(error).split())) from None
    finally:
        logging.disable(logging.NOTSET)


def _without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _without_nulls(it) if isinstance(it, dict) else it for key, it in values.items() if it is not None}


def _typed(key: str, value: Any, annotation: Any) -> Any:
    """Files that were edited by hand have "1e-5" for a float, 4096.0 for an integer and 1 for true."""
    try:
        return TypeAdapter(annotation).validate_python(value) if isinstance(value, str | int | float) else value
    except (ValidationError, PydanticUserError):
        raise ValueError(f"{key} = {value!r}") from None


@contextmanager
def explaining_refusals(family: str) -> Iterator[None]:
    refusal = f"Plait's {family} decoder cannot honour this in the model's config.json"
    try:
        yield
    except Unsupported as setting:
        raise PlaitError(f"{refusal}: {setting}") from None
    except ValidationError as error:
        fault = error.errors()[0]
        key = ".".join(map(str, fault["loc"]))
        raise PlaitError(f"{refusal}: {key} = {fault['input']!r} ({fault['msg']})") from None
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"the model's config.json holds a value that makes no sense, or Plait's {family} decoder misreads it"
        raise PlaitError(f"{cause}: {error!r}") from None


def _require(values: Mapping[str, Any], allowed: Mapping[str, tuple[Any, ...]]) -> None:
    for key, choices in allowed.items():
        if values.get(key) is not None and values[key] not in choices:
            raise Unsupported(f"{key} = {values[key]!r}")
