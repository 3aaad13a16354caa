"""Exported files, loaded by a fresh process that cannot import tpuapps, against NumPy and SciPy."""

import pickle
import warnings

import numpy as np
import pytest
from scipy import ndimage

import tpuapps as ta
import tpuapps.numpy as tnp
from tests.conftest import BACKENDS
from tests.processes import run_python
from tpuapps import ops, physics

RANDOM = np.random.default_rng(0)
GRID = RANDOM.random((32, 40), np.float32)
OTHER_GRID = RANDOM.random((32, 40), np.float32)
MATRIX = RANDOM.normal(size=(40, 24)).astype(np.float32)
BOX = RANDOM.dirichlet(np.ones(9)).reshape(3, 3)
STAR = np.array([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]])

needs_tensorflow = pytest.mark.skipif("tensorflow" not in BACKENDS, reason="TensorFlow is not being tested")


def repeated(field, weights, steps, **options):
    for _ in range(steps):
        field = ndimage.correlate(field, weights, **options)
    return field


@ta.jit(static_argnames="steps")
def mixture(grid, steps, counts, scale):
    smooth = physics.evolve(grid, BOX, steps=steps, mode="wrap", strategy="shift")
    return {"product": (smooth @ MATRIX) * scale, "rest": (tnp.sort(counts) + 2**40, tnp.cumsum(counts))}


COUNTS = np.array([2**53 + 1, -7, 3])
EXAMPLE = np.zeros_like(GRID), 3, np.zeros_like(COUNTS), 1.0
INPUTS = [GRID, COUNTS, np.float64(0.5)]


def assert_mixture(product, ordered, running):
    np.testing.assert_allclose(
        product, repeated(GRID, BOX, 3, mode="wrap") @ MATRIX / 2, atol=1e-5, strict=True
    )
    np.testing.assert_array_equal(ordered, np.sort(COUNTS) + 2**40, strict=True)
    np.testing.assert_array_equal(running, np.cumsum(COUNTS), strict=True)


def elsewhere(folder, script, given, without):
    """Run `script`, which makes `answer` from `given`."""
    (folder / "given").write_bytes(pickle.dumps(given))
    start = (
        f"import os, pickle, numpy as np; os.chdir({str(folder)!r}); given = pickle.load(open('given', 'rb'))"
    )
    end = "pickle.dump(answer, open('answer', 'wb'))"
    run_python("\n".join([start, script, end]), without=["tpuapps", without], JAX_PLATFORMS="cpu")
    return pickle.loads((folder / "answer").read_bytes())


RUN_STABLEHLO = """
import jax, jax.extend
jax.config.update("jax_enable_x64", True)
client = jax.extend.backend.get_backend()
program = client.compile_and_load(open("f.mlir").read(), client.devices()[:1])
answer = [np.asarray(result) for result in program.execute([jax.device_put(x) for x in given])]
"""

RUN_SAVEDMODEL = """
import tensorflow as tf
model = tf.saved_model.load("model")
served = model.signatures["serving_default"](**{f"input_{n}": tf.constant(x) for n, x in enumerate(given)})
answer = tf.nest.map_structure(lambda x: x.numpy(), (model(*given), served))
"""

RUN_LITERT = """
import importlib.util
if importlib.util.find_spec("ai_edge_litert"):
    from ai_edge_litert.interpreter import Interpreter
else:
    import tensorflow as tf
    Interpreter = tf.lite.Interpreter
answer = {}
for name, inputs in given.items():
    interpreter = Interpreter(f"{name}.tflite")
    operators = {operator["op_name"] for operator in interpreter._get_ops_details()}
    dtypes = {np.dtype(tensor["dtype"]).name for tensor in interpreter.get_tensor_details()}
    run = interpreter.get_signature_runner()
    codes = {}
    for n, values in enumerate(inputs):
        scale, zero = run.get_input_details()[f"input_{n}"]["quantization"]
        codes[f"input_{n}"] = np.asarray(np.clip(np.round(values / scale + zero), -128, 127), np.int8)
    results = []
    for key, result in sorted(run(**codes).items()):
        scale, zero = run.get_output_details()[key]["quantization"]
        results.append((result.astype(float) - zero) * scale)
    answer[name] = results, operators, dtypes
"""


def test_stablehlo_runs_elsewhere(framework, tmp_path):
    pytest.importorskip("jax")
    assert ta.export(mixture, *EXAMPLE, path=tmp_path / "f.mlir", format="stablehlo") == tmp_path / "f.mlir"
    assert_mixture(*elsewhere(tmp_path, RUN_STABLEHLO, INPUTS, without="tensorflow"))


def test_exported_sums_are_right_without_compiler_options(framework, tmp_path):
    pytest.importorskip("jax")
    column, matrix, points = np.arange(1024.0)[:, None] % 3, RANDOM.random((3, 3)), RANDOM.random((16385, 3))

    def sums(xp, column, matrix, points):
        wide = xp.broadcast_to(column, (2, 1024, 1024))
        return xp.sum(wide), wide.ravel() @ (wide + 1).ravel(), xp.sum((matrix @ points.T) ** 2, axis=0)

    ta.export(lambda *arrays: sums(tnp, *arrays), column, matrix, points, path=tmp_path / "f.mlir")
    results = elsewhere(tmp_path, RUN_STABLEHLO, [column, matrix, points], without="tensorflow")
    for ours, theirs in zip(results, sums(np, column, matrix, points), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-12)


def test_stablehlo_follows_the_plan_for_a_tpu(framework, tmp_path):
    texts = {}
    for target in ("cpu", "tpu-v5e"):
        with ta.config(plan_for=target):
            texts[target] = ta.export(ops.matmul, np.eye(8), np.eye(8), path=tmp_path / "f.mlir").read_text()
    assert "xi8>" in texts["tpu-v5e"]
    assert "xi8>" not in texts["cpu"]


@pytest.mark.exhaustive
@needs_tensorflow
def test_a_savedmodel_runs_elsewhere_and_replaces_an_older_one(tmp_path):
    ta.export(tnp.negative, GRID, path=tmp_path / "model")
    ta.export(mixture, *EXAMPLE, path=str(tmp_path / "model"), format="savedmodel")
    called, served = elsewhere(tmp_path, RUN_SAVEDMODEL, INPUTS, without="jax")
    assert_mixture(called["product"], *called["rest"])
    assert_mixture(*(served[f"output_{n}"] for n in range(3)))


@physics.stencil
def react(u):
    return 0.25 * (u[1, 0] + u[-1, 0] + u[0, 1] + u[0, -1]) - 0.5 * u[0, 0] * u[0, 0]


def evolving(mode, strategy="auto"):
    return (
        lambda x: physics.evolve(x, BOX, steps=2, mode=mode, cval=0.5, strategy=strategy),
        lambda x: repeated(x, BOX, 2, mode=mode, cval=0.5),
    )


def as_numpy(function):
    return lambda *x: function(tnp, *x), lambda *x: function(np, *x)


# Each is a function to export and its reference.
FOR_THE_EDGE_TPU = {
    "product": as_numpy(lambda xp, x: x @ MATRIX),
    "exact_product": (lambda x: ops.matmul(x, MATRIX), lambda x: x @ MATRIX),
    "product_from_the_left": as_numpy(lambda xp, x: xp.matmul(OTHER_GRID.T.astype(float), x)),
    "vector_product": as_numpy(lambda xp, x: xp.reshape(x, (-1,))[:40] @ MATRIX),
    "slices": as_numpy(lambda xp, x: (x[2:, 1:-1] + x[:-2, 1:-1] + x[1:-1, 2:] + x[1:-1, :-2]) / 4),
    "two_in_two_out": as_numpy(lambda xp, x, y: (xp.tanh(x - y), xp.abs(0.5 - y[:3]) ** 2)),
    "clipped_and_used_again": as_numpy(
        lambda xp, x: xp.clip(x - 0.5, -0.1, 0.2) + xp.maximum(x - 0.5, 0) - x
    ),
    "correlate": (lambda x: physics.correlate(x, BOX), lambda x: ndimage.correlate(x, BOX)),
    "laplace": (physics.laplace, ndimage.laplace),
    "conv": (lambda x: ops.conv(x, BOX, mode="same"), lambda x: ndimage.correlate(x, BOX, mode="constant")),
    **{mode: evolving(mode) for mode in ("reflect", "constant", "wrap")},
    "folded": evolving("mirror", "conv"),
    "heat": (
        lambda x: physics.heat(x, diffusivity=1, dx=1, dt=0.2, steps=2, boundary="neumann"),
        lambda x: repeated(x, STAR, 2),
    ),
    "rule": (
        lambda x: physics.evolve(x, react, steps=1),
        lambda x: ndimage.correlate(x, [[0, 0.25, 0], [0.25, 0, 0.25], [0, 0.25, 0]]) - x * x / 2,
    ),
}
# From the table of supported operations in Coral's "TensorFlow models on the Edge TPU".
CORAL = {
    "ADD",
    "SUB",
    "MUL",
    "RELU",
    "TANH",
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "FULLY_CONNECTED",
    "QUANTIZE",
}
CORAL |= {"RESHAPE", "TRANSPOSE", "SLICE", "STRIDED_SLICE", "CONCATENATION", "PAD"}


def inputs_of(name):
    return (GRID, OTHER_GRID.astype(float)) if name == "two_in_two_out" else (GRID,)


@pytest.fixture(scope="module")
def litert_answers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("litert")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "export")
        for name, (function, _) in FOR_THE_EDGE_TPU.items():
            ta.export(function, *inputs_of(name), path=folder / f"{name}.tflite", format="litert")
    ta.export(lambda x: 2 * x, GRID / 10, path=folder / "calibrated.tflite", calibration=[(GRID,)])
    given = {name: inputs_of(name) for name in [*FOR_THE_EDGE_TPU, "calibrated"]}
    return elsewhere(folder, RUN_LITERT, given, without="jax")


@pytest.mark.exhaustive
@needs_tensorflow
@pytest.mark.parametrize("name", FOR_THE_EDGE_TPU)
def test_litert_runs_elsewhere_in_the_edge_tpus_operators(litert_answers, name):
    results, operators, dtypes = litert_answers[name]
    expected = FOR_THE_EDGE_TPU[name][1](*inputs_of(name))
    for result, wanted in zip(results, expected if isinstance(expected, tuple) else [expected], strict=True):
        assert result.shape == wanted.shape
        assert np.abs(result - wanted).max() < 0.03 * np.ptp(wanted)
    assert operators <= CORAL
    assert dtypes <= {"int8", "int32"}


@needs_tensorflow
def test_a_result_that_8_bits_cannot_carry_is_reported(tmp_path):
    with pytest.warns(UserWarning, match="off by up to"):
        ta.export(physics.laplace, 300 + GRID, path=tmp_path / "f.tflite")


@needs_tensorflow
def test_calibration_widens_the_int8_range(litert_answers):
    np.testing.assert_allclose(litert_answers["calibrated"][0][0], 2 * GRID, atol=0.02)


@needs_tensorflow
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (tnp.exp, "lacks EXP"),
        (lambda x: x @ x.T, "BATCH_MATMUL|FULLY_CONNECTED on several rows"),
        (lambda x: x[::2] + 1, "STRIDED_SLICE with a step"),
        (
            lambda x: (e := tnp.exp(x - x.max(1, keepdims=True))) / e.sum(1, keepdims=True),
            "SOFTMAX on several rows",
        ),
        (lambda x: x.reshape(4, 8, 4, 10) + 1, "more than three axes"),
    ],
)
def test_what_the_edge_tpu_lacks_is_named(tmp_path, function, text):
    with pytest.warns(UserWarning, match=text):
        assert ta.export(function, GRID, path=tmp_path / "f.tflite").stat().st_size


@needs_tensorflow
@pytest.mark.parametrize(
    ("function", "text"),
    [
        (tnp.sort, "no operator for"),
        (lambda x: ta.while_loop(lambda u: u.sum() > 1, lambda u: u / 2, x), "loop's length depends"),
        (
            lambda x: ta.while_loop(lambda s: s[0] < 10**9, lambda s: (s[0] + 1, -s[1]), (0, x))[1],
            "256 steps",
        ),
        (tnp.zeros_like, "does not depend"),
        (lambda x: x, "no operation"),
        (lambda x: tnp.abs(tnp.fft.fft(x)), "complex"),
    ],
)
def test_a_function_without_an_int8_form_is_refused_and_the_old_file_stays(tmp_path, function, text):
    (tmp_path / "f.tflite").write_text("old")
    with pytest.raises(ta.UnsupportedError, match=text):
        ta.export(function, GRID, path=tmp_path / "f.tflite")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("args", "options", "error", "text"),
    [
        ((GRID,), {"format": "onnx"}, ValueError, "format must be"),
        (("text",), {}, TypeError, "static_argnames"),
        ((COUNTS,), {"format": "litert"}, TypeError, r"int64\[3\]"),
        ((GRID * np.inf,), {"format": "litert"}, ValueError, "finite"),
        ((GRID,), {"format": "litert", "calibration": [GRID]}, TypeError, "tuples of arguments"),
        ((GRID,), {"format": "litert", "calibration": [(MATRIX,)]}, ValueError, "has shapes"),
        ((GRID,), {"calibration": [(GRID,)]}, ValueError, "not quantised"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, args, options, error, text):
    with pytest.raises(error, match=text):
        ta.export(tnp.negative, *args, path=tmp_path / "f", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("format", ["savedmodel", "litert", "stablehlo"])
def test_a_folder_of_other_files_is_not_replaced(tmp_path, format):
    (tmp_path / "assets").write_text("mine")
    with pytest.raises(FileExistsError):
        ta.export(tnp.negative, GRID, path=tmp_path, format=format)
    assert (tmp_path / "assets").read_text() == "mine"


def test_a_missing_tensorflow_is_named(tmp_path):
    script = f"""
        import tpuapps as ta
        try:
            ta.export(lambda x: x + 1, 1.0, path={str(tmp_path / "model")!r})
        except ImportError as error:
            print(error)
    """
    assert "pip install tensorflow" in run_python(script, without=["tensorflow"]).stdout
