"""Arrays on disk as tiles, which operations read and write a piece at a time; and tables in files."""

from tpuapps.storage.arrays.drafts import save
from tpuapps.storage.arrays.layout import CorruptArrayError
from tpuapps.storage.arrays.stored import StaleArrayError, StoredArray, open

__all__ = ["CorruptArrayError", "StaleArrayError", "StoredArray", "open", "save"]
