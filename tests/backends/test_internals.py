"""Each framework's private parts are used in one module, and are still where that module looks for them."""

import ast
import copyreg
import importlib
import pickle
import re
import sys
from pathlib import Path

import numpy as np
import pytest

import tpuapps

PACKAGE = Path(tpuapps.__file__).parent
# The compiler's script runs where tpuapps is not installed, so it cannot share JAX's adapter.
ADAPTERS = {
    r"jax\.(_|(experimental|extend|interpreters|lib)\b)(?!_version)|jaxlib\.|.*\b_private_parameters": {
        "backends/jax/internals.py",
        "backends/compiler_main.py",
        *(str(path.relative_to(PACKAGE)) for path in PACKAGE.glob("backends/jax/fused/**/*.py")),  # Pallas
    },
    r"(tensorflow|tf)\.(_(?!_version)|(compiler|core|python|lite\.python)\b)|.*_get_compiler_ir": {
        "backends/tensorflow/internals.py"
    },
    r"numba\.(_|(core|cpython|np)\b)|llvmlite\.|.*\.(make_array|magic_tuple)$": {"runtime/native.py"},
}


def names_in(source):
    """What a module imports, reads or passes by keyword, and the dotted names that it holds as text."""
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (f"{alias.name}." for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute():
                yield ast.unparse(node)
            case ast.keyword(str(name)):
                yield name
            case ast.Constant(str(text)) if re.fullmatch(r"[\w.]+", text):
                yield text


def test_only_the_adapters_use_private_parts():
    names = {
        path.relative_to(PACKAGE).as_posix(): set(names_in(path.read_text(encoding="utf-8")))
        for path in PACKAGE.rglob("*.py")
    }
    for pattern, adapters in ADAPTERS.items():
        assert {path for path, used in names.items() if any(map(re.compile(pattern).match, used))} == adapters


def test_jax_has_not_moved_them():
    jax = pytest.importorskip("jax")
    from tpuapps.backends.jax import internals

    assert importlib.import_module(internals.PLUGIN_LOG.name).logger is internals.PLUGIN_LOG
    if jax.__version_info__ >= (0, 11):
        assert callable(internals.evict_trace)
    if jax.__version_info__ >= (0, 12):
        layout = importlib.import_module("jax._src.layout").AutoLayout
        assert type(layout) in copyreg.dispatch_table
        assert pickle.loads(pickle.dumps(layout)) is layout
    table = np.arange(1000, dtype=np.float32)
    lowered = internals.lower(internals.trace(lambda x, unused: [x + table], [table, table]))
    handles = jax.devices()[:1]
    program = internals.deserialize(internals.serialize(lowered.compile()), lowered, handles)
    np.testing.assert_array_equal(program(table, table)[0], 2 * table)
    traced = internals.trace(
        lambda x: internals.in_one_kernel(lambda: [jax.lax.fori_loop(0, 3, lambda _, y: y + y, x)]), [table]
    )
    lowered = internals.lower(traced)
    assert re.search(r" call\(.*xla_cpu_small_call", lowered.compile().as_text())


@pytest.mark.exhaustive
def test_tensorflow_has_not_moved_them():
    tf = pytest.importorskip("tensorflow")
    from tpuapps.backends.tensorflow import internals

    assert internals.has_started_tpu() == bool(
        sys.modules[internals.TPU_REGISTRY].get_initialized_tpu_systems()
    )
    source = (PACKAGE / "backends/tensorflow/primitives.py").read_text(encoding="utf-8")
    used = set(re.findall(r"\b(xla|xla_data_pb2)\.(\w+)", source))
    assert used and all(hasattr(getattr(internals, module), name) for module, name in used)
    assert "stablehlo.negate" in internals.stablehlo(
        tf.function(lambda x: -x, jit_compile=True), [tf.TensorSpec([2])]
    )
    schema, error = internals.litert_parts()
    assert schema.ModelT and issubclass(error, Exception)


def test_numba_has_not_moved_them():
    numba = pytest.importorskip("numba")
    from tpuapps.runtime import native

    assert isinstance(numba.njit(cache=True)(first_of)._cache, native.FunctionCache)
    assert {"load_overload", "save_overload"} <= set(dir(native.FunctionCache))

    @numba.extending.intrinsic
    def first(_, array):
        def build(context, builder, signature, values):
            assert all(flag[0] in "+-" for flag in native.cpu_features(context).split(",") if flag)
            slot = native.cgutils.alloca_once(builder, native.ir.IntType(64))
            builder.store(builder.load(native.data_pointer(context, builder, array, values[0])), slot)
            return builder.load(slot)

        return numba.int64(array), build

    assert numba.njit(lambda values: first(values))(np.array([7, 8])) == 7


def first_of(values):
    return values[0]
