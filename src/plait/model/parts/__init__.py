"""What models are made of. Each part says which parameters it has, how they are cut, how it runs and what it costs."""

from plait.model.parts.attention import Attention
from plait.model.parts.experts import Experts
from plait.model.parts.gated_delta import GatedDelta
from plait.model.parts.latent_attention import LatentAttention
from plait.model.parts.layer import Layer
from plait.model.parts.mlp import Mlp
from plait.model.parts.norm import Norm
from plait.model.parts.qk_norm import QkNorm
from plait.model.parts.residual import Dropout, Multiplier
from plait.model.parts.rotary import Rotary
from plait.model.parts.router import Router
from plait.model.parts.shared_experts import SharedExperts

__all__ = [
    "Attention",
    "Dropout",
    "Experts",
    "GatedDelta",
    "LatentAttention",
    "Layer",
    "Mlp",
    "Multiplier",
    "Norm",
    "QkNorm",
    "Rotary",
    "Router",
    "SharedExperts",
]
