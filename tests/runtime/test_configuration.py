import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import tpuapps as ta
from tpuapps.runtime import configuration, settings


@pytest.fixture(autouse=True)
def restore_process_settings(monkeypatch):
    monkeypatch.setattr(configuration, "_process", ())


def test_a_block_overrides_configure_which_overrides_the_environment(monkeypatch):
    monkeypatch.setenv("TPUAPPS_MEMORY_LIMIT", "1kB")
    monkeypatch.setenv("TPUAPPS_STRICT", "1")
    monkeypatch.setenv("TPUAPPS_BACKEND", "numpy")
    monkeypatch.setenv("TPUAPPS_DEVICE", "CPU")
    assert settings() == configuration.Settings(backend="numpy", device="cpu", memory_limit=1000, strict=True)
    ta.configure(memory_limit=2000)
    with ta.config(memory_limit=3000), ta.config(strict=False):
        assert (settings().memory_limit, settings().strict) == (3000, False)
    assert (settings().memory_limit, settings().strict) == (2000, True)


def test_a_block_belongs_to_its_thread_or_task():
    async def limit_seen(limit):
        with ta.config(memory_limit=limit):
            await asyncio.sleep(0)
            return settings().memory_limit

    async def both():
        return await asyncio.gather(limit_seen(1), limit_seen(2))

    assert asyncio.run(both()) == [1, 2]
    ta.configure(memory_limit=7)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(settings).result()
        with ta.config(memory_limit=8):
            assert pool.submit(settings).result().memory_limit == 7


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("2GB", 2 * 10**9), ("1.5 MiB", 3 << 19), ("64k", 64_000), ("100", 100), (1e6, 10**6)],
)
def test_sizes(text, nbytes):
    with ta.config(memory_limit=text):
        assert settings().memory_limit == nbytes


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("backend", "torch"),
        ("device", "cuda"),
        ("memory_limit", "lots"),
        ("memory_limit", -1),
        ("memory_limit", True),
        ("precision", "int8"),
        ("strict", "maybe"),
        ("plan_for", "tpu"),
        ("progress", "loud"),
    ],
)
def test_a_bad_value_names_its_setting(name, value):
    with pytest.raises(ValueError, match=f"{name} must be .*{value}"):
        ta.configure(**{name: value})


def test_a_bad_variable_or_keyword_is_named(monkeypatch):
    with pytest.raises(TypeError, match=r"no setting 'backnd'.*backend"):
        ta.configure(backnd="jax")
    monkeypatch.setenv("TPUAPPS_MEMORY_LIMIT", "plenty")
    with pytest.raises(ValueError, match="TPUAPPS_MEMORY_LIMIT"):
        settings()
