"""Neighbourhood attention under the names of NATTEN 0.21. Older ones are in `legacy`."""

from graphattn.natten.functional import na1d, na2d, na3d
from graphattn.natten.modules import (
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
