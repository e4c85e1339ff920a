"""Matching the decoder's tensors with those of a source's files, whatever their names and forms there."""

import re
from collections.abc import Iterable, Mapping

from torch import Tensor

from plait.checkpoint.format.regions import Form
from plait.checkpoint.format.source_map import Shapes, Traced
from plait.checkpoint.hf.pretrained import are_different, check_model, load_model, stored_tensors
from plait.errors import PlaitError
from plait.layout.specs import TensorSpec, tensors_of
from plait.model.parts.vocabulary import EMBEDDING, HEAD
from plait.model.setup import Setup
from plait.model.wrappers import PREFIXES, WRAPPERS, head_beside
from plait.state.buffers import FlatBuffers


class DecoderSource:
    """For files whose tensors have the `stored` shapes. With none, for the files that `save_pretrained` would write."""

    def __init__(self, setup: Setup, stored: Shapes | None) -> None:
        self._model = model = setup.untuned_architecture()
        self._tuned = setup.architecture()
        self._folder, self._config, self._stored = setup.model_folder, setup.decoder_config or {}, stored or {}
        saved = WRAPPERS.get(self._config["source_type"], "model.")
        self._body = next((it for it in (saved, *PREFIXES) if f"{it}norm.weight" in self._stored), saved)
        self._head = HEAD if HEAD in self._stored else head_beside(self._body)
        specs = model.parameter_specs()
        self._shapes = {name: it.shape for name, it in (tensors_of(specs) | model.buffers).items()}
        self._expected: dict[str, Form] = {}  # By their names in the files.
        for name, tensor in tensors_of(spec for spec in specs if spec.layer is None).items():
            key = self._head if name == HEAD else self._body + name.removeprefix("model.")
            self._expected[key] = Form.plain(name, tensor.shape)
        for layer, numbers in model.kinds.items():
            forms = model.forms(layer)
            for number in numbers:
                self._expect(number, forms)

    @classmethod
    def of_folder(cls, setup: Setup) -> "DecoderSource":
        return cls(setup, {key: it.shape for key, it in stored_tensors(setup.model_folder)[1].items()})

    def check(self) -> None:
        check_model(
            self._folder, {key: TensorSpec(key, it.shape) for key, it in self._expected.items()}, self._is_beside
        )
        if self._model.head.tied and are_different(self._folder, self._head, self._body + "embed_tokens.weight"):
            raise PlaitError(
                "the model's config ties its embedding to its head, but its files hold two different matrices; "
                "set tie_word_embeddings to false in its config.json"
            )

    def load(self, buffers: FlatBuffers, extras: Mapping[str, Tensor]) -> None:
        forms, key = self._expected, self._body + "embed_tokens.weight"
        if self._model.head.tied != self._tuned.head.tied:  # An adapter gives the head its own copy.
            (region,) = forms[key].regions
            forms = forms | {key: forms[key]._replace(regions=(region, region._replace(name=HEAD)))}
        load_model(self._folder, buffers, forms, extras)

    def traced(self) -> Traced:
        """A stored tensor that contradicts the config is left out."""
        stored, forms = self._stored or {key: it.shape for key, it in self._expected.items()}, self._expected
        if self._model.head.tied:
            forms = forms | {self._head: Form.plain(EMBEDDING, self._shapes[EMBEDDING])}
        regions = {
            key: forms[key].regions for key, shape in stored.items() if key in forms and forms[key].shape == shape
        }
        regions |= {key: () for key in stored if key not in forms and self._is_beside(key)}
        frozen = tensors_of(spec for spec in self._tuned.parameter_specs() if spec.frozen).keys() & self._shapes
        return Traced(stored, regions, self._shapes, frozen, self._model.buffers.keys())

    def _expect(self, layer: int, forms: Iterable[Form]) -> None:
        """Give each tensor the first form that the files have. One that they lack is expected in its first form."""
        own, prefix, taken = f"model.layers.{layer}.", f"{self._body}layers.{layer}.", set[str]()
        for form in sorted(forms, key=lambda form: prefix + form.key not in self._stored):
            if taken.isdisjoint(names := [region.name for region in form.regions]):
                taken.update(names)
                regions = tuple(region._replace(name=own + region.name) for region in form.regions)
                self._expected[prefix + form.key] = form._replace(regions=regions)

    def _is_beside(self, key: str) -> bool:
        """Whether a tensor that the decoder lacks is a part of its own, and no sign of a config that does not fit."""
        if key == self._head or key.endswith("rotary_emb.inv_freq"):
            return True
        if layer := re.match(rf"{re.escape(self._body)}layers\.(\d+)\.(.*)", key):
            ignored = (rule.name for rule in self._model.stored if not rule.tensors)
            extra = int(layer[1]) - len(self._model.layers)
            if extra < 0:
                return any(f"{layer[2]}.".startswith(f"{name}.") for name in ignored)
            return extra < (self._config.get("num_nextn_predict_layers") or 0)  # Multi-token prediction.
        return not key.startswith(
            (self._head.removesuffix("weight"), f"{self._body}embed_tokens.", f"{self._body}norm.")
        )
