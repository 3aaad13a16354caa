"""All that knows pandas' private API: the hooks, and the dtypes and labels of its results.

Importing this registers the hooks. The files beside this folder know only arrays and the engine.
"""

import os
from pathlib import Path

from pandas.util import _exceptions

from tpuapps.db.pandas.adapter import frames, groupbys, merges, rolling  # noqa: F401
from tpuapps.db.pandas.routing import patch

# pandas blames a warning on the first caller outside its folder, which must not be our wrapper.
_exceptions.find_stack_level()  # fills the folder in
patch(_exceptions, "_pkg_dir", lambda folder: (folder, str(Path(__file__).parents[3]) + os.sep))
