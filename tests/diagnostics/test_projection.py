import pytest

from gemkiln.diagnostics.projection import OVERHEAD, Rates, measure_rates, project
from gemkiln_export.generated.geometry import FULL_SIZE

ENDLESS = 1e30


def test_with_endless_arithmetic_a_token_costs_the_bytes_that_it_reads():
    settings = project(FULL_SIZE, Rates(ENDLESS, ENDLESS, memory=1e12))["settings"]
    q4, small = (own["tokens_per_second"] for name, own in settings.items() if "regress" in name)
    # The published sizes: 1.65G dense weights, 1.43G in the chosen experts, and 0.74G in the table.
    assert 1e3 / q4 / OVERHEAD == pytest.approx((1.65 * 34 + (1.43 + 0.74) * 18) / 32, rel=0.01)
    assert 1e3 / small / OVERHEAD == pytest.approx((1.65 + 1.43 + 0.74) * 18 / 32, rel=0.01)


def test_it_names_the_setting_that_answers_soonest_without_another_export():
    projected = project(FULL_SIZE, Rates(int8=4e11, fp32=1.5e11, memory=2.5e10))
    waits = [own["answer_seconds"] for own in projected["settings"].values()]
    assert waits == sorted(waits, reverse=True)
    assert projected["soonest"] == "--mode autoregressive"


def test_rates_are_measured_even_with_hardly_any_memory():
    assert min(vars(measure_rates(1, available_memory=0)).values()) > 0
