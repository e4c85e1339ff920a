"""A model's config.json as transformers resolves it, and the refusal of what the decoder cannot honour."""

import json
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from plait.data.cache import cache_root, digest_of
from plait.errors import PlaitError

# Keys that would change any family's computation, with the values for which they do not.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "is_causal": (True,),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "per_layer_config": ({},),
    "dual_chunk_attention_config": (),
}


class Unsupported(Exception):
    """Its argument names the setting."""


class Config(BaseModel):
    """The keys that all families share are checked here. Any other is an attribute too."""

    model_config = ConfigDict(frozen=True, extra="allow")

    vocab_size: PositiveInt
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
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

    def window(self, layer: int) -> int | None:
        """By `layer_types`: how many tokens a token sees in that layer, itself included. None for all."""
        kinds, layers, window = self.layer_types, self.num_hidden_layers, self.sliding_window
        windows = {"full_attention": None} | ({"sliding_attention": window} if window else {})
        if len(kinds) != layers or kinds[layer] not in windows:
            raise Unsupported(f"layer_types = {kinds!r} with {layers} layers and window {window}")
        return windows[kinds[layer]]


def resolve(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The file's keys with transformers' defaults filled in, and old spellings changed to today's. Plain JSON.

    Importing transformers takes seconds. So ranks are handed the result, and it is cached for restarts and for
    torchrun's ranks, each of which comes this way.
    """
    _require(stored, _NEUTRAL)
    if "AutoModelForCausalLM" in (stored.get("auto_map") or {}):
        raise Unsupported("auto_map, which asks for the model's own code")
    path = cache_root() / "configs" / f"{digest_of([stored, version('transformers')])}.json"
    try:
        resolved = json.loads(path.read_bytes())
    except (OSError, ValueError):  # A file that was cut short does not parse.
        resolved = json.loads(text := _as_transformers_has_it(stored))
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
    # Some families leave this one to their model's code.
    return {
        **resolved,
        "head_dim": resolved.get("head_dim") or resolved["hidden_size"] // resolved["num_attention_heads"],
    }


def _as_transformers_has_it(stored: Mapping[str, Any]) -> str:
    from huggingface_hub.errors import StrictDataclassClassValidationError
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[stored["model_type"]]
    # A null number or flag takes its default, where transformers would refuse it.
    unset = {key for key, it in stored.items() if it is None and isinstance(getattr(kind, key, None), bool | float)}
    given = {key: deepcopy(it) for key, it in stored.items() if key not in {*unset, "dtype", "torch_dtype"}}
    config = kind.__new__(kind)
    logging.disable(logging.WARNING)  # transformers' remarks are about its own classes.
    try:
        # Its last step enforces rules that the decoder has no need of, such as heads that divide the hidden size.
        with suppress(StrictDataclassClassValidationError):
            config.__init__(**given)
        config.standardize_rope_params()  # Again, as its models do: only now does it see keys beside the rope's own.
        return str(config.to_json_string(use_diff=False))
    except Exception as error:  # Each class raises whatever it likes.
        raise ValueError(" ".join(str(error).split())) from None
    finally:
        logging.disable(logging.NOTSET)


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
