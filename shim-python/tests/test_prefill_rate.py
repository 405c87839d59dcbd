import pytest

from kvsidecar.engines._layer.prefill import PrefillRate


def test_a_prompt_costs_what_those_of_about_its_length_did_without_what_every_request_costs():
    rate = PrefillRate()
    rate.record(5, 0.1)
    assert rate.seconds(1000) is None
    rate.record(1000, 1.1)
    rate.record(32_000, 64.1)
    assert [rate.seconds(500), rate.seconds(30_000)] == pytest.approx([0.5, 60])


def test_one_slow_prefill_is_ignored_and_a_lasting_change_is_followed():
    rate = PrefillRate()
    for seconds in 30, 1, 1:
        rate.record(1000, seconds)
    assert rate.seconds(1000) == pytest.approx(1)
    for _ in range(3):
        rate.record(1000, 2)
    assert rate.seconds(1000) == pytest.approx(2)
