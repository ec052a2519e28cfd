"""Neighbourhood attention behind NATTEN's names, which `graphattn.natten` exports."""
