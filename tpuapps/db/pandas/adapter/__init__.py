"""All that knows pandas' private API: the hooks, and the dtypes and labels of its results.

Importing this registers the hooks. The files beside this folder know only arrays and the engine.
"""

import inspect
import os
from pathlib import Path
from types import FrameType, SimpleNamespace

from pandas.util import _exceptions

from tpuapps.db.pandas.adapter import frames, groupbys, merges, rolling  # noqa: F401
from tpuapps.db.pandas.routing import patch

_PACKAGE = str(Path(__file__).parents[3]) + os.sep


def _file_of(frame: FrameType) -> str:
    name = inspect.getfile(frame)
    return _exceptions.__file__ if name.startswith(_PACKAGE) else name


# pandas blames a warning on the first caller outside its folder, which must not be our wrapper.
if hasattr(_exceptions, "_pkg_dir"):
    _exceptions.find_stack_level()  # fills the folder in
    patch(_exceptions, "_pkg_dir", lambda folder: (folder, _PACKAGE))
else:
    patch(
        _exceptions, "inspect", lambda _: SimpleNamespace(currentframe=inspect.currentframe, getfile=_file_of)
    )
