"""The real card's comparison, with no card: the fake driver against captures of nvidia-smi."""

import pytest

from tests.fake_nvml import GEFORCE, H100, L40S, steady
from tests.gpu.comparison import disagreements, number, rows
from tests.support.commands import running
from tests.support.needs import data_file

CARDS = {"h100": H100, "l40s": L40S, "rtx4080": GEFORCE}


@pytest.fixture(scope="module")
def captured_and_scraped(new_fake_nvml):
    driver, captures = new_fake_nvml(), {}
    for name, card in CARDS.items():
        (row,) = rows(data_file(f"nvidia-smi/{name}.csv").read_text())
        watts = number(row["power.draw.instant"])
        gpu = driver.add(card, steady(watts), bus_id=row["pci.bus_id"])
        # The captures come from three machines, and their UUIDs are blanked.
        own = {"uuid": gpu.uuid, "index": str(gpu.index), "driver_version": "590.48.01"}
        captures[name] = row | own
    with running(env=driver.env) as agent:
        return captures, agent.scrape_when(lambda s: len(s.all("device_up")) == len(CARDS))


@pytest.mark.parametrize("name", CARDS)
def test_each_fake_card_agrees_with_the_capture_of_the_real_one(captured_and_scraped, name):
    captures, scrape = captured_and_scraped
    assert disagreements(captures[name], scrape, captures[name]) == {}


@pytest.mark.parametrize(
    ("field", "text"),
    [
        ("name", "NVIDIA H200"),
        ("memory.used", "20297 MiB"),  # with the driver's reserve
        ("power.draw", "500.00 W"),
        ("temperature.memory", "N/A"),
        ("fan.speed", "30 %"),
        ("clocks.current.video", "1980 MHz"),
        ("pcie.link.width.current", "8"),
        ("remapped_rows.pending", "Yes"),
        ("clocks_event_reasons.hw_thermal_slowdown", "Active"),
    ],
)
def test_a_wrong_missing_or_extra_value_is_named(captured_and_scraped, field, text):
    captures, scrape = captured_and_scraped
    row = captures["h100"] | {field: text}
    assert list(disagreements(row, scrape, row)) == [field]
