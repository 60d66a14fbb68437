import csv
from datetime import datetime, timedelta

import pytest

from tests.sources.smilog.logs import BLANK_UUID, REAL_LOGS, plain_joules, report_of
from tests.support.needs import data_file


@pytest.mark.parametrize("name", REAL_LOGS)
def test_energy_is_that_of_a_plain_integration(name):
    path = data_file(f"power-logs/{name}")
    report = report_of(path)
    assert report.only["energy_joules"] == pytest.approx(plain_joules(path), rel=0.005)
    assert report.only["missed_seconds"] == 0
    assert report.notes == []


def as_excel_shows_it(stamp):
    time = datetime.fromisoformat(stamp.replace("/", "-")) + timedelta(milliseconds=50)
    return f"{time:%M:%S.%f}"[:7]


@pytest.mark.parametrize("name", REAL_LOGS)
@pytest.mark.parametrize(
    ("rounded", "error"),
    [(as_excel_shows_it, 0.005), (lambda s: s[:19], 0.02)],
    ids=["tenths", "whole"],
)
def test_timestamps_that_a_spreadsheet_rounded_give_about_the_same_energy(
    read, name, rounded, error
):
    path = data_file(f"power-logs/{name}")
    header, *rows = path.read_text().splitlines(keepends=True)
    report = read(header + "".join(rounded(row[:23]) + row[23:] for row in rows))
    assert report.only["energy_joules"] == pytest.approx(plain_joules(path), rel=error)
    assert [note.split(":")[0] for note in report.notes] == ["coarse timestamps"]


@pytest.mark.parametrize("name", ["h100", "h100-mig", "l40s", "rtx2080-windows", "rtx4080"])
def test_a_capture_of_every_field_gives_its_state(name):
    path = data_file(f"nvidia-smi/{name}.csv")
    with path.open() as file:
        (row,) = csv.DictReader(file, skipinitialspace=True)

    def number(column):
        return None if row[column] == "[N/A]" else float(row[column].split()[0])

    report = report_of(path)
    assert report.only["state"] == {
        "gpu_utilization": number("utilization.gpu [%]"),
        "memory_utilization": pytest.approx(
            100 * number("memory.used [MiB]") / number("memory.total [MiB]")
        ),
        "tensor_core_utilization": None,
        "bandwidth_utilization": None,
        "temperature": number("temperature.gpu"),
        "power_consumption": number("power.draw.instant [W]"),
    }
    assert (report.only["model"], report.only["uuid"]) == (row["name"], BLANK_UUID)
    assert report.notes == []
