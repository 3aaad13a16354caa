"""Arrays on disk as tiles, which operations read and write a piece at a time; and tables in files."""

from tpuapps.storage.arrays import open, save
from tpuapps.storage.layout import CorruptArrayError
from tpuapps.storage.stored import StaleArrayError, StoredArray

__all__ = ["CorruptArrayError", "StaleArrayError", "StoredArray", "open", "save"]
