"""The agent as a real Prometheus 3 sees it."""

import csv
import json
import subprocess
import tarfile
from datetime import datetime

import bcrypt
import numpy as np
import pytest
import trustme

from tests.fake_nvml import GEFORCE, H100, square
from tests.support.commands import http_get, running
from tests.support.needs import data_file, program
from tests.support.prometheus import job, lint, prometheus
from tests.support.waiting import wait_for

pytestmark = pytest.mark.component

POWER = "accelscope_device_power_samples_watts"
FORMATS = ("PrometheusText0.0.4", "OpenMetricsText1.0.0", "PrometheusProto")


def test_promtool_finds_nothing_and_every_format_gives_the_same_series(fake_nvml, tmp_path):
    with tarfile.open(data_file("host/sys.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    fake_nvml.add(H100 | {"name": 'A "name"\\\nof two lines'}, power=square(100, 650, hertz=5))
    fake_nvml.add(GEFORCE)
    with running(f"--path.sysfs={tmp_path}/sys", env=fake_nvml.env) as agent:
        agent.scrape_when(lambda scrape: (scrape.get(f"{POWER}_count", index=1) or 0) > 150)
        text = http_get(f"{agent.url}/metrics")[1]
        assert b"accelscope_host_sensor_temperature_celsius{" in text
        assert lint(text) == ""
        assert lint(text + b"# HELP a_total A.\n# TYPE a_total gauge\na_total 1\n") != ""
        jobs = [
            job(name, agent.url, scrape_protocols=[name], always_scrape_classic_histograms=True)
            for name in FORMATS
        ]
        with prometheus(*jobs) as server:
            wait_for(lambda: server.value("sum(up)") == 3)
            seen = [
                {str(each["metric"] | {"job": ""}) for each in server.query(f'{{job="{name}"}}')}
                for name in FORMATS
            ]
    assert len(seen[0]) > 300
    assert seen[0] == seen[1] == seen[2]


@pytest.mark.parametrize("interval", ["1s", "30s"])
def test_a_swing_five_times_a_second_shows_between_scrapes_seconds_apart(fake_nvml, interval):
    fake_nvml.add(H100, power=square(100, 650, hertz=5))
    with (
        running(f"--interval={interval}", env=fake_nvml.env) as agent,
        prometheus(job("agent", agent.url, seconds=3)) as server,
    ):
        wait_for(lambda: (server.value(f"count_over_time({POWER}_sum[1m])") or 0) >= 6, 60)
        at = server.query("up")[0]["value"][0]

        def rise(name):
            return server.value(f"{name} - min_over_time({name}[1m])", at)

        low, high = (
            server.value(f"histogram_quantile({q}, rate({POWER}_bucket[1m]))", at)
            for q in (0.25, 0.75)
        )
        joules, binned = rise("accelscope_device_energy_joules_total"), 0.02 * rise(f"{POWER}_sum")
    print(f"p25 {low:.1f} W, p75 {high:.1f} W, histogram {binned:.1f} J, counter {joules:.1f} J")
    assert 75 < low <= 100
    assert 600 < high <= 650
    assert binned == pytest.approx(joules, rel=0.01)


def held_watts(path):
    """The log's power on a 1 ms grid, read without the agent's reader."""
    with path.open() as file:
        rows = list(csv.DictReader(file, skipinitialspace=True))
    column = "power.draw.instant [W]" if "power.draw.instant [W]" in rows[0] else "power.draw [W]"
    rows = [row for row in rows if row[column]]
    times = [datetime.fromisoformat(row["timestamp"].replace("/", "-")).timestamp() for row in rows]
    watts = [float(row[column].removesuffix(" W")) for row in rows]
    return np.repeat(watts[:-1], np.round(np.diff(times) * 1000).astype(int))


@pytest.mark.parametrize("name", ["a100-square-wave", "v100-square-wave", "rtx4090-step"])
def test_native_quantiles_of_a_real_log_are_within_a_bucket_of_numpy(name):
    log = data_file(f"power-logs/{name}.csv")
    watts, shares = held_watts(log), (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)
    with running(f"--replay={log}", "--replay.speed=1000") as agent:
        scrape = agent.scrape_when(lambda s: (s.get(f"{POWER}_count") or 0) >= len(watts) // 20 - 1)
        both = job("agent", agent.url, always_scrape_classic_histograms=True)
        with prometheus(both, native=True) as server:
            (stored,) = wait_for(lambda: server.query(POWER))
            quantiles = [server.value(f"histogram_quantile({q}, {POWER})") for q in shares]
            classic = server.value(f'{POWER}_bucket{{le="150.0"}}')
            zeros = server.value(
                "histogram_fraction(-1e-3, 1e-3, accelscope_device_utilization_samples_ratio)"
            )
    histogram = stored["histogram"][1]
    assert float(histogram["count"]) == scrape.get(f"{POWER}_count")
    assert classic == scrape.get(f"{POWER}_bucket", le="150.0")
    assert zeros > 0
    _, lower, upper, _ = histogram["buckets"][0]
    assert float(upper) / float(lower) == pytest.approx(2 ** (1 / 32))
    buckets_off = np.abs(np.log2(quantiles / np.quantile(watts, shares))) * 32
    print(f"{name}: at most {buckets_off.max():.2f} buckets off")
    assert buckets_off.max() <= 1


def test_prometheus_scrapes_with_a_client_certificate_and_a_password(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(
        tmp_path / "a.pem"
    )
    pair = {"cert_file": f"{tmp_path}/a.pem", "key_file": f"{tmp_path}/a.pem"}
    mutual = {"client_auth_type": "RequireAndVerifyClientCert", "client_ca_file": "ca.pem"}
    users = {"prom": bcrypt.hashpw(b"secret", bcrypt.gensalt(4)).decode()}
    web = tmp_path / "web.yml"
    web.write_text(json.dumps({"tls_server_config": pair | mutual, "basic_auth_users": users}))
    subprocess.run([program("promtool"), "check", "web-config", web], check=True)
    trust, login = {"ca_file": f"{tmp_path}/ca.pem"}, {"username": "prom", "password": "secret"}
    with running("--demo", f"--web.config.file={web}") as agent:
        jobs = [
            job("both", agent.url, scheme="https", tls_config=trust | pair, basic_auth=login),
            job("no password", agent.url, scheme="https", tls_config=trust | pair),
            job("no certificate", agent.url, scheme="https", tls_config=trust, basic_auth=login),
        ]
        with prometheus(*jobs) as server:
            wait_for(lambda: server.value("count(up)") == 3 and server.value('up{job="both"}'))
            assert server.value("sum(up)") == 1
