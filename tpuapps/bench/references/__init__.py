"""Outside answers for the library's operations: pandas, SciPy, NumPy, a closed form or a textbook loop.

None of them runs a strategy or a kernel. They take from the library only the types of problems and results.
"""

from tpuapps.bench.references import arrays, graphs, grids, linear_algebra, mapping, search, sequences
from tpuapps.bench.references.known import Known

REFERENCES: dict[str, Known] = {
    name: known
    for module in (arrays, graphs, grids, linear_algebra, mapping, search, sequences)
    for name, known in module.REFERENCES.items()
}
