"""From documents to token ids and labels."""

import json
from array import array
from collections.abc import Collection, Sequence
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plait.data.cache import digest_of_file
from plait.data.chat.marks import Interval
from plait.data.chat.messages import Chat, Completion
from plait.data.chat.template import ChatTemplate
from plait.data.documents import IGNORED, Continuation, Tokens
from plait.data.rows import RowError
from plait.data.tokenizing.token_bytes import (
    LOST_CHARACTERS,
    RoundTrip,
    TokenSizes,
    by_bytes,
    by_offsets,
    is_byte_level,
)
from plait.errors import PlaitError
from plait.hub.download import description_files

GENERIC_CLASS = "PreTrainedTokenizerFast"  # Uses tokenizer.json as it is.
MISNAMED_CLASS = (
    f"the tokenizer's class does not fit its tokenizer.json and would garble text, so {GENERIC_CLASS} is used "
    "instead, and named in checkpoints; rows tokenized so"
)
_NO_TEMPLATE = "rows whose tools or chat_template_kwargs are left out, since the model has no chat template"
_PROBE = "Lima is the capital of Peru"


class Rendered(NamedTuple):
    text: str
    trained: list[Interval] | None = None  # None: all of it.
    templated: bool = False  # A chat template writes its own special tokens.
    stop_tokens: Collection[str] = ()
    notices: Collection[str] = ()
    lead: Sequence[int] = ()  # The ids of a prefix that was added only to steer the tokenizer, and is dropped.


def tokenizer_files(folder: Path) -> dict[str, Path]:
    files = description_files(folder)
    return {name: path for name, path in files.items() if name not in ("config.json", "generation_config.json")}


def tokenizer_identity(folder: Path) -> dict[str, Any]:
    """All that decides how the model in `folder` tokenizes, wherever that folder lies."""
    identity = {name: digest_of_file(path) for name, path in tokenizer_files(folder).items()}
    if not identity:
        return {}
    config = folder / "config.json"
    model_type = json.loads(config.read_bytes()).get("model_type") if config.is_file() else None
    return identity | {"model_type": model_type} | {name: version(name) for name in ("transformers", "tokenizers")}


def load_tokenizer(folder: Path) -> Any:
    if not tokenizer_files(folder):
        raise RowError(f"this row needs a tokenizer and {folder} has none; add its files, or give rows of input_ids")
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        # A model's own class keeps only the file's vocabulary, and brings its own way to split text.
        if not _keeps_text(tokenizer) and (folder / "tokenizer.json").is_file():
            generic = PreTrainedTokenizerFast.from_pretrained(folder)
            if _keeps_text(generic):
                tokenizer, generic.replaces_class = generic, True
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # transformers and tokenizers raise plain Exception too.
        cause = " ".join(str(error).split())
        raise PlaitError(f"cannot load the tokenizer in {folder}, which needs a tokenizer.json: {cause}") from None
    if backend.get_vocab_size() <= len(tokenizer.added_tokens_decoder):
        raise PlaitError(f"the tokenizer in {folder} has no vocabulary; add the model's tokenizer.json")
    backend.no_truncation()
    backend.no_padding()
    return tokenizer


def _keeps_text(tokenizer: Any) -> bool:
    backend = tokenizer.backend_tokenizer
    backend.no_truncation()
    return bool(backend.decode(backend.encode(_PROBE, add_special_tokens=False).ids).strip() == _PROBE)


class Encoder:
    """Loads the tokenizer when the first row needs it. `render` is for one thread, and `encode` for any."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    @cached_property
    def _tokenizer(self) -> Any:
        return load_tokenizer(self._folder)

    @property
    def _backend(self) -> Any:
        return self._tokenizer.backend_tokenizer

    @cached_property
    def _template(self) -> ChatTemplate | None:
        return ChatTemplate(self._tokenizer) if self._tokenizer.chat_template else None

    @cached_property
    def _sizes(self) -> TokenSizes | None:
        """Only for a byte-level tokenizer, where they are exact and can stand in for the slower offsets."""
        return TokenSizes(self._backend) if is_byte_level(self._backend) else None

    @cached_property
    def _round_trip(self) -> RoundTrip:
        return RoundTrip(self._backend)

    @cached_property
    def _line_break(self) -> list[int]:
        """The ids of a line break, if the tokenizer puts a space before a text, as SentencePiece's do; else none."""
        adds_space = self._backend.encode("a", add_special_tokens=False).tokens[:1] not in (["a"], [])
        return self._backend.encode("\n", add_special_tokens=False).ids if adds_space else []

    @cached_property
    def _around_text(self) -> tuple[list[int], list[int]]:
        """The special tokens that the tokenizer puts before a text, and those that end a document."""
        probe = self._backend.encode("a")
        added = probe.special_tokens_mask
        own = [index for index, special in enumerate(added) if not special] or [len(added)]
        before, after, end = probe.ids[: own[0]], probe.ids[own[-1] + 1 :], self._tokenizer.eos_token_id
        return before, after if end is None or end in after else [*after, end]

    def render(self, document: str | Continuation | Completion | Chat) -> Rendered:
        _ = self._around_text  # Loads the tokenizer here, where a failure is told with its row.
        if isinstance(document, Chat):
            if self._template:
                text, trained, stop_tokens, notices = self._template.render(document)
                return _checked(Rendered(text, trained, True, stop_tokens, notices))
            if document.without_template is None:
                raise RowError(
                    "this row is a chat and the model has no chat template; use its instruct version as --model, "
                    "or give --chat-template a .jinja file or a model that has one"
                )
            lost = [_NO_TEMPLATE] if document.tools or document.options else []
            return self.render(document.without_template)._replace(notices=lost)
        if isinstance(document, Completion):
            text = document.prompt + document.completion
            return _checked(Rendered(text, [(len(document.prompt), len(text))]))
        # A line break in front takes the space that the tokenizer would add at the cut.
        if isinstance(document, Continuation):
            return _checked(Rendered("\n" * bool(self._line_break) + document.text, lead=self._line_break))
        return _checked(Rendered(document))

    def token_ids(self, tokens: Collection[str]) -> list[int]:
        return sorted(self._tokenizer.convert_tokens_to_ids(token) for token in tokens)

    def encode(self, batch: list[Rendered], notices: list[tuple[int, str]]) -> list[Tokens]:
        """Each document's ids and labels. `notices` gets what the user should hear, with the document's number.

        The tokenizer spreads a batch over all cores, outside Python's lock.
        """
        if not batch:
            return []
        is_partly_trained = any(rendered.trained for rendered in batch)
        encode_batch = (
            self._backend.encode_batch if is_partly_trained and not self._sizes else self._backend.encode_batch_fast
        )
        encodings = encode_batch([rendered.text for rendered in batch], add_special_tokens=False)
        ids, places = self._joined(batch, encodings)
        notices += self._check_round_trip(batch, ids, [own for _, own in places])
        edges = self._sizes.edges(ids) if is_partly_trained and self._sizes else None
        labels = np.full(len(ids), IGNORED, np.int64)
        documents = []
        for rendered, encoding, (whole, own) in zip(batch, encodings, places, strict=True):
            if rendered.trained is None:
                documents.append(Tokens(ids[whole]))
                continue
            own_edges = edges and edges[own.start : own.stop + 1]
            for first, last in self._trained_tokens(rendered.text, rendered.trained, encoding, own_edges):
                trained = slice(own.start + first, own.start + last)
                labels[trained] = ids[trained]
            labels[own.stop : whole.stop] = ids[own.stop : whole.stop]
            documents.append(Tokens(ids[whole], labels[whole], whole=True))
        return documents

    def _check_round_trip(self, batch: list[Rendered], ids: np.ndarray, places: list[slice]) -> list[tuple[int, str]]:
        texts, notices = [it.text[1:] if it.lead else it.text for it in batch], []
        for number in self._round_trip.suspects(texts, ids, places):
            text, own = texts[number], ids[places[number]].tolist()
            if self._round_trip.loses_characters(text, own):
                notices.append((number, LOST_CHARACTERS))
            elif self._round_trip.joins_words(text, own):
                written = self._backend.decode(own[:20])
                raise RowError(
                    f"the tokenizer in {self._folder} loses the spaces of this text, which comes back as {written!r}; "
                    "replace its tokenizer.json and tokenizer_config.json with the model's original ones"
                )
        if getattr(self._tokenizer, "replaces_class", False):
            notices += [(number, MISNAMED_CLASS) for number in range(len(batch))]
        return notices

    def _joined(self, batch: list[Rendered], encodings: list[Any]) -> tuple[np.ndarray, list[tuple[slice, slice]]]:
        """All the ids, and where each document stands in them, with and without the special tokens around its text."""
        joined, places = array("I"), []  # `array` takes a list several times as fast as numpy does.
        for rendered, encoding in zip(batch, encodings, strict=True):
            ids, start = encoding.ids, len(joined)
            if rendered.lead and ids[: len(rendered.lead)] == rendered.lead:
                ids = ids[len(rendered.lead) :]
            before, after = ([], []) if rendered.templated else self._around_text
            # A text that spells out its own BOS or EOS does not get a second.
            before = [] if ids[: len(before)] == before else before
            after = [] if ids[len(ids) - len(after) :] == after else after
            for part in (before, ids, after):
                joined.fromlist(part)
            places.append((slice(start, len(joined)), slice(start + len(before), len(joined) - len(after))))
        return np.array(joined, np.int64), places

    def _trained_tokens(
        self, text: str, intervals: list[Interval], encoding: Any, edges: Sequence[int] | None
    ) -> list[Interval]:
        if edges and intervals:
            if found := by_bytes(edges, text, intervals):
                return found
            encoding = self._backend.encode(text, add_special_tokens=False)
        return by_offsets(encoding.offsets, intervals)


def _checked(rendered: Rendered) -> Rendered:
    try:
        rendered.text.encode()
    except UnicodeEncodeError as error:
        near = rendered.text[max(0, error.start - 20) : error.start]
        raise RowError(f"the text after {near!r} is not valid Unicode; save the file as UTF-8") from None
    return rendered
