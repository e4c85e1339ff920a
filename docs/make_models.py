"""Writes models.md from the families, each built with the configs that it is tested on. A test checks the page."""

import textwrap
from pathlib import Path

from plait.layout.degrees import Layout
from plait.model.families import FAMILIES, NO_FALLBACK, read_architecture
from plait.model.parts import Attention, Experts, LatentAttention, Mlp
from plait.model.parts.gated_delta import GatedDelta
from plait.model.parts.per_layer_inputs import PerLayerInput
from plait.model.parts.vocabulary import Head
from plait.model.stages import fits
from plait.model.wrappers import ALIASES, WRAPPERS
from tests.model.family_cases import all_cases

PAGE = Path(__file__).with_name("models.md")
INTRODUCTION = """\
# Models

<!-- Written by `python -m docs.make_models`. Edit that script or the families, not this page. -->

Plait's own decoder trains these families. The axes listed combine freely, with each other and with `--vpp`, every
schedule, `--recompute` and packing. Each feature listed is tested against transformers on those axes. `ep` needs a
model that has experts.
"""
ENDING = """
The decoder trains {aliases}. It also trains a text model of a family above inside {wrappers}. Only the \
text model is trained, and [the export](export.md) keeps the rest.

An option that the decoder cannot honour is refused at start, by name. With only `--dp` and `--sharding`, and not in \
fp8, transformers' own class then trains the model, as it does [other models](training.md#other-hugging-face-models). \
{strict} have no such fallback, and nor have quantized weights.

To add a family, see [Architecture](architecture.md#add-a-family).
"""

# By column: each feature, with the kind of part that may have it, and whether one does.
FEATURES = {
    "Mixes tokens by": {
        "attention": (Attention, lambda it: True),
        "latent attention": (LatentAttention, lambda it: True),
        "gated delta rule": (GatedDelta, lambda it: True),
    },
    "Attention has": {
        "windows": (Attention, lambda it: it.window),
        "q/k norm": (Attention, lambda it: it.qk_norm),
        "partial rotary": (Attention, lambda it: it.rotary and it.rotary.partial_rotary_factor < 1),
        "longrope": (Attention, lambda it: it.rotary and it.rotary.rope_type == "longrope"),
        "layers without rotary": (Attention, lambda it: not it.rotary),
        "queries scaled by position": (Attention, lambda it: it.query_growth),
        "softcap": (Attention, lambda it: it.softcap),
        "sinks": (Attention, lambda it: it.sinks),
        "output gate": (Attention, lambda it: it.output_gate),
        "V from K": (Attention, lambda it: it.kv_projections == 1),
        "shared KV": (Attention, lambda it: it.shared_kv),
    },
    "Feed-forward": {
        "MLP": (Mlp, lambda it: True),
        "experts": (Experts, lambda it: True),
        "shared experts": (Experts, lambda it: it.shared),
        "expert groups": (Experts, lambda it: it.router.groups != (1, 1)),
        "balancing bias": (Experts, lambda it: it.router.balancing_bias),
    },
    "Also": {
        "per-layer embeddings": (PerLayerInput, lambda it: True),
        "logit softcap": (Head, lambda it: it.softcap),
    },
}
AXES = {axis: Layout(**{axis: 2}) for axis in ("dp", "sharding", "pp", "tp", "sep")} | {"ep": Layout(dp=2, ep=2)}


def row(family: str) -> list[str]:
    models = [read_architecture(case.config_json()) for case in all_cases() if case.family == family]
    parts = [part for model in models for part in (*model.parts, model.head)]
    cells = [
        [name for name, (kind, has) in features.items() if any(isinstance(it, kind) and has(it) for it in parts)]
        for features in FEATURES.values()
    ]
    cells.append([axis for axis, layout in AXES.items() if any(fits(model, layout) for model in models)])
    return [f"`{family}`", *map(", ".join, cells)]


def page() -> str:
    titles = ["`model_type`", *FEATURES, "Axes"]
    rows = [titles, ["---"] * len(titles), *map(row, sorted(FAMILIES))]
    ending = ENDING.format(
        aliases=", ".join(f"`{alias}` as `{family}`" for alias, family in ALIASES.items()),
        wrappers=listed(sorted(WRAPPERS), "or"),
        strict=listed([*NO_FALLBACK, *ALIASES], "and"),
    )
    wrapped = (textwrap.fill(line, 120, break_on_hyphens=False) for line in ending.split("\n"))
    return "\n".join([INTRODUCTION, *(f"| {' | '.join(cells)} |" for cells in rows), *wrapped])


def listed(names: list[str], conjunction: str) -> str:
    *others, last = (f"`{name}`" for name in names)
    return f"{', '.join(others)} {conjunction} {last}"


if __name__ == "__main__":
    PAGE.write_text(page())
