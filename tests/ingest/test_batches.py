import math
import struct

import pytest

from accelscope.client import wire
from tests.ingest.harness import record

GOOD = record(wire.HISTOGRAM, "t", [1, 2], model="x")


def test_the_documented_bytes_are_read(ingest):
    datagram = bytes.fromhex("ff415301 68 0500 0100 74ff6dff78 000000000000e03f")
    assert ingest.send(datagram).series() == {"t_count,m=x": 1, "t_sum,m=x": 0.5}


def test_each_kind_of_record(ingest):
    for _ in range(2):
        ingest.send_records(
            GOOD,
            record(wire.HISTOGRAM, "t", [0.5] * 1000, model="x"),
            record(wire.COUNTER, "tokens", [3, 4]),
            record(wire.GAUGE, "loss", [9, -1]),
            record(wire.DROPPED, "", [5]),
            record(wire.GAUGE, "nothing", []),
        )
    assert ingest.series() == {
        "t_count,model=x": 2004, "t_sum,model=x": 1006, "tokens_total": 14, "loss": -1
    }  # fmt: skip
    assert ingest.scrape().get("ingest_client_dropped_samples_total") == 10


def test_batches_and_lines_add_up_to_one_series(ingest):
    assert ingest.send_records(GOOD).send("t:4|d|#model:x").series()["t_sum,model=x"] == 7


@pytest.mark.parametrize("size", [1, 500])
def test_non_finite_values_cost_only_themselves(ingest, size):
    for _ in range(2):
        ingest.send_records(record(wire.HISTOGRAM, "t", [1, math.nan, -math.inf] * size))
    assert ingest.series() == {"t_count": 2 * size, "t_sum": 2 * size}
    assert ingest.rejected() == {"not_finite": 4 * size}
    assert ingest.scrape().get("ingest_samples_total") == 2 * size


@pytest.mark.parametrize(
    ("bad", "reason"),
    [
        (record(b"z", "new", [1]), "unsupported"),
        (record(wire.COUNTER, "new", [-1]), "negative_counter"),
        (record(wire.DROPPED, "", [math.nan]), "not_finite"),
        (record(wire.GAUGE, "t", [1]), "type_conflict"),
        (record(wire.GAUGE, "new", [1], le="1"), "bad_label"),
        (wire.record(wire.GAUGE, b"new\xffalone", struct.pack("<d", 1)), "malformed"),
        (wire.record(wire.GAUGE, b"new\xc3", struct.pack("<d", 1)), "invalid_utf8"),
    ],
)
def test_a_bad_record_costs_only_itself(ingest, bad, reason):
    assert ingest.send_records(GOOD, bad, GOOD).rejected() == {reason: 1}
    assert ingest.series() == {"t_count,model=x": 4, "t_sum,model=x": 6}


def test_a_batch_that_is_cut_off_keeps_its_whole_records(ingest):
    for length in range(1, len(GOOD)):
        ingest.send_records(GOOD, GOOD[:length])
    assert ingest.rejected() == {"malformed": len(GOOD) - 1}
    assert ingest.series()["t_count,model=x"] == 2 * (len(GOOD) - 1)


def test_another_version_is_not_guessed_at(ingest):
    assert ingest.send(wire.MARK + b"\x02" + GOOD).rejected() == {"unsupported": 1}
    assert ingest.series() == {}
