"""The zarr store of a draft. It has a module of its own, so that zarr is imported only to be used."""

from typing import Any

from zarr.storage import LocalStore


class DraftStore(LocalStore):
    """Writes each file in place, which takes half the time, as nobody sees a draft.

    After a failure zarr goes on with the other tiles of the call, which would bring a removed draft back.
    """

    has_failed = False

    async def set(self, key: str, value: Any) -> None:
        if self.has_failed:
            raise ValueError("An earlier write to this array failed.")
        try:
            (self.root / key).parent.mkdir(parents=True, exist_ok=True)
            (self.root / key).write_bytes(value.as_numpy_array())
        except OSError:
            self.has_failed = True
            raise
