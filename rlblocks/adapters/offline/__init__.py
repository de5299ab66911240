"""Fills a buffer from a recorded dataset, with its episodes intact, and writes one out."""

from rlblocks.adapters.offline.fill import fill_from_dataset, fill_from_minari
from rlblocks.adapters.offline.minari_export import save_to_minari

__all__ = ["fill_from_dataset", "fill_from_minari", "save_to_minari"]
