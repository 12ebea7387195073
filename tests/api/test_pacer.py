"""How long tokens are held to be sent together."""

import pytest

from gaudi_serve.cluster.api.pacer import Pacer
from gaudi_serve.config import ServerSettings


@pytest.mark.parametrize(
    ("settings", "gaps_ms"),
    [
        ({"device": "cpu"}, [2.5, 20, 50, 250]),
        ({"device": "cpu", "max_token_hold_s": 0}, [0.125, 1, 8, 250]),
        ({"device": "hpu"}, [0.125, 1, 8, 250]),
        ({"device": "hpu", "max_token_hold_s": 0.01}, [2.5, 10, 10, 250]),
    ],
)
def test_the_gap_follows_the_device_the_setting_and_the_load(settings, gaps_ms):
    pacer = Pacer(ServerSettings.parse({"model": "any"} | settings))
    assert [1000 * pacer.gap_s(n) for n in (1, 8, 64, 2000)] == pytest.approx(gaps_ms)
