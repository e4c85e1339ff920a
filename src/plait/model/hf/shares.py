"""Loading a class of transformers so that each rank reads only its share, and none holds the whole model."""

from collections import Counter, defaultdict
from pathlib import Path

from torch import Tensor

from plait.checkpoint.format.regions import Form
from plait.checkpoint.hf.pretrained import are_different, load_model, stored_tensors
from plait.model.hf import causal_lm, names
from plait.state.buffers import FlatBuffers
from plait.state.module_tensors import plain_parameters, saved_buffers, state_names


class StoredShares:
    """The way from the files to the model's tensors, as traced through transformers' own loading."""

    def __init__(self, folder: Path) -> None:
        self._folder, model = folder, causal_lm.build_meta(folder)
        stored = {key: it.shape for key, it in stored_tensors(folder)[1].items()}
        regions, parameters = names.trace(model, stored, (), lambda _: None).regions, plain_parameters(model)
        self._forms: dict[str, Form] = {}
        self._copies: list[tuple[str, str]] = []  # Files may hold a tied weight under both names.
        firsts: dict[object, str] = {}
        for key, its in regions.items():
            if not its or any(region.name not in parameters for region in its):
                continue
            if (first := firsts.setdefault(its, key)) == key:
                self._forms[key] = Form(key, stored[key], its)
            else:
                self._copies.append((first, key))
        self._names = defaultdict[str, list[str]](list)
        for name, saved_as in state_names(model).items():
            self._names[saved_as].append(name)
        found = Counter[str]()
        for form in self._forms.values():
            for region in form.regions:
                found[region.name] += region.numel
        self.buffers: dict[str, Tensor] = names.stored_buffers(model, folder)
        # These only `from_pretrained` can make, or can refuse with the reason.
        self.untraced = [name for name, it in parameters.items() if found[name] != it.numel()]
        self.untraced += [name for name in saved_buffers(model) if name not in self.buffers]
        self.untraced += [copy for first, copy in self._copies if are_different(folder, first, copy)]

    def load(self, buffers: FlatBuffers) -> None:
        """A tied weight is offered under each of its names, since an adapter may have untied it."""
        forms = {}
        for key, form in self._forms.items():
            regions = tuple(region._replace(name=name) for region in form.regions for name in self._names[region.name])
            forms[key] = form._replace(regions=regions)
        load_model(self._folder, buffers, forms, as_served=True)
