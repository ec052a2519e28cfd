"""Neighbourhood attention under the names of NATTEN 0.17, with 0.14's functions."""

from graphattn.fronts.natten.legacy.functional import AXES
from graphattn.fronts.natten.legacy.modules import (
    NeighborhoodAttention1D,
    NeighborhoodAttention2D,
    NeighborhoodAttention3D,
)
from graphattn.fronts.natten.stand_in import install
from graphattn.fronts.natten.switches import has_fused_na, use_fused_na

na1d, na2d, na3d = (on.na for on in AXES.values())
na1d_qk, na2d_qk, na3d_qk = (on.qk for on in AXES.values())
na1d_av, na2d_av, na3d_av = (on.av for on in AXES.values())
natten1dqkrpb, natten1dqk, natten1dav = AXES[1].qkrpb, na1d_qk, na1d_av
natten2dqkrpb, natten2dqk, natten2dav = AXES[2].qkrpb, na2d_qk, na2d_av

__version__ = "0.17.5"
"""The version of NATTEN that code should take this for."""

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "has_fused_na",
    "install",
    "na1d",
    "na1d_av",
    "na1d_qk",
    "na2d",
    "na2d_av",
    "na2d_qk",
    "na3d",
    "na3d_av",
    "na3d_qk",
    "natten1dav",
    "natten1dqk",
    "natten1dqkrpb",
    "natten2dav",
    "natten2dqk",
    "natten2dqkrpb",
    "use_fused_na",
]
