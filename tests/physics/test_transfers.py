"""What stays on the device from one round of steps to the next."""

import numpy as np
import pytest

import tpuapps as ta
from tests.physics.helpers import assert_close, noise
from tpuapps import physics
from tpuapps.physics.stepping.stepper import TimeStepper

VELOCITY = (1500 + 100 * noise((200, 200))).astype(np.float32)


def shot(steps, **options):
    survey = {"sources": [(990, 990)], "wavelet": physics.ricker(20), "receivers": [(900, 900)]}
    with ta.profile() as profile:
        result = physics.wave(
            VELOCITY,
            dx=10,
            dt=1e-3,
            duration=steps * 1e-3,
            absorb_width=0,
            strategy="shift",
            **survey,
            **options,
        )
    return result, profile


def test_a_wave_sends_its_velocity_once_and_fetches_one_field(framework, target):
    _, profile = shot(1024)
    assert profile.launches == profile.fetches == profile.steps[0].batches >= 4
    assert profile.bytes_to_device // VELOCITY.nbytes == 3  # with the field now and a step ago
    assert profile.bytes_to_host // VELOCITY.nbytes == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("limit", [None, "1MB"])
def test_windows_find_their_own_velocity_again(framework, limit):
    whole, _ = shot(60)
    with ta.config(memory_limit=limit):
        in_rounds, profile = shot(60, snapshot_every=7)
    assert profile.steps[0].batches > 8
    assert_close(in_rounds.u, whole.u)


def test_heat_sends_its_coefficients_once(framework, target, monkeypatch):
    def heat():
        with ta.profile() as profile:
            options = {"diffusivity": VELOCITY / 2, "source": VELOCITY.T.copy(), "boundary": "neumann"}
            return physics.heat(VELOCITY, dx=1, steps=40, strategy="shift", **options), profile

    expected, at_once = heat()
    monkeypatch.setattr(TimeStepper, "most_steps", 5)
    result, in_rounds = heat()
    assert_close(result, expected)
    assert (at_once.launches, in_rounds.launches) == (1, 8)
    assert in_rounds.bytes_to_device < at_once.bytes_to_device + VELOCITY.nbytes / 2
    assert in_rounds.bytes_to_host <= at_once.bytes_to_host
