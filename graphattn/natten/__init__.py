"""Neighbourhood attention under the names of NATTEN 0.21. Older ones are in `legacy`."""

from graphattn.fronts.natten.functional import na1d, na2d, na3d
from graphattn.fronts.natten.modules import (
    NeighborhoodAttention1D,
    NeighborhoodAttention2D,
    NeighborhoodAttention3D,
)

__all__ = [
    "NeighborhoodAttention1D",
    "NeighborhoodAttention2D",
    "NeighborhoodAttention3D",
    "na1d",
    "na2d",
    "na3d",
]
