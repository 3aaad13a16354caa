"""Sending every program that a job runs on the CPU through a GPU's compiler too."""

import contextlib
from unittest import mock

import tpuapps as ta
from tpuapps import backends
from tpuapps.runtime import programs
from tpuapps.runtime.planning import compilers


@contextlib.contextmanager
def compiled_for(card):
    """Run the block with the card's plan. Gives a list that ends up with a report on each of its programs.

    `explain` would stop at the first result that the job needs.
    """
    backend = backends.load(compilers.tracing_device().backend)
    compile_here, lowered, reports = backend.compile, [], []

    def compile_and_lower(function, specs, *rest):
        lowered.append(backend.lower(function, specs, "cuda"))
        return compile_here(function, specs, *rest)

    with (
        ta.config(plan_for=card, strict=True),
        mock.patch.object(backend, "compile", compile_and_lower),
        mock.patch.object(programs, "cache", programs.BoundedCache(programs.CACHE_SIZE)),
    ):
        yield reports
    assert lowered, "no program ran"
    reports.extend(compilers.analyse(program, card) for program in lowered)
