"""Safe replacement of files. The code is in `tpuapps.outputs`, where the lower layers reach it too."""

from tpuapps.outputs import COMPRESSIONS, check_output, format_suffix, open_output, replacing

__all__ = ["COMPRESSIONS", "check_output", "format_suffix", "open_output", "replacing"]
