"""The unit under a real systemd, installed by the commands in docs/systemd.md."""

import re

import pytest

from tests.deploy.rig.guest import PATIENCE_SECONDS
from tests.deploy.rig.rapl import COUNTER, made_up_rapl
from tests.deploy.rig.readings import has_rapl, lacks_kernel_log, paused_gpus, sampled_gpus
from tests.support.needs import ROOT
from tests.support.waiting import wait_for

pytestmark = pytest.mark.deploy

URL = "http://127.0.0.1:10090"
CONFIG = "/etc/accelscope/config.yaml"
DROP_INS = "/etc/systemd/system/accelscope.service.d"
FAKE_DRIVER = (
    "[Service]\nEnvironment=LD_LIBRARY_PATH=/opt/fake-nvml\nReadWritePaths=/opt/fake-nvml\n"
)


class Service:
    def __init__(self, guest):
        self.guest = guest

    def __getitem__(self, name):
        return self.guest.run(f"systemctl show --value --property={name} accelscope")

    @property
    def journal(self):
        return self.guest.run("journalctl --output=cat --unit=accelscope")

    def scrape_with(self, gpus):
        return self.guest.scrape_when(URL, lambda scrape: len(sampled_gpus(scrape)) == gpus)

    def add(self, drop_in):
        self.guest.run(f"""
            install -Dm644 -t {DROP_INS} /payload/deploy/systemd/drop-ins/{drop_in}.conf
            systemctl daemon-reload
            systemctl restart accelscope
        """)

    def sandboxed(self, script):
        """What a script prints in the agent's place, with the unit's user and limits."""
        self.guest.write("/opt/probe", f"exec >/run/accelscope/out 2>&1\n{script}\n")
        self.guest.write(
            f"{DROP_INS}/probe.conf", "[Service]\nExecReload=\nExecReload=-sh /opt/probe"
        )
        return self.guest.run("""
            systemctl daemon-reload
            systemctl reload accelscope
            cat /run/accelscope/out
        """)


@pytest.fixture(scope="module")
def installed(guest):
    commands = re.search(r"```sh\n(.*?)```", (ROOT / "docs" / "systemd.md").read_text(), re.DOTALL)
    # The guest has no network, so it takes the environment that the image's build installed.
    offline = [line for line in commands[1].splitlines() if "/opt/accelscope" not in line]
    guest.write(f"{DROP_INS}/fake-driver.conf", FAKE_DRIVER)
    guest.run("ln -s /payload/accelscope /opt; python3 /payload/fake_driver.py /opt/fake-nvml 0 1")
    guest.run("\n".join(["cd /payload", *(line.removeprefix("sudo ") for line in offline)]))
    assert guest.run("systemctl is-enabled accelscope") == "enabled"
    return guest


@pytest.fixture
def service(installed):
    installed.run(f"""
        systemctl stop accelscope
        find {DROP_INS} -type f -not -name fake-driver.conf -delete
        cp /payload/config.yaml {CONFIG}
        systemctl daemon-reload
        systemctl start accelscope
    """)
    service = Service(installed)
    yield service
    print(service.journal)  # pytest shows it after a failure


def test_it_serves_once_started_reads_the_gpus_unprivileged_and_stops_cleanly(service):
    service.guest.run(f"curl --silent --fail {URL}/-/ready")
    assert service.scrape_with(gpus=2).get("source_up", source="host") == 1
    processes = service.guest.run("cat /sys/fs/cgroup/system.slice/accelscope.service/cgroup.procs")
    assert len(processes.split()) == 2
    for pid in processes.split():
        assert service.guest.run(f"ps -o user:20= {pid}") == "accelscope"
        status = service.guest.run(f"cat /proc/{pid}/status")
        assert {"CapBnd:\t0000000000000000", "Seccomp:\t2"} <= set(status.splitlines())
    service.guest.run(
        "systemd-analyze security --threshold=25 accelscope; systemctl stop accelscope"
    )
    assert service["Result"] == "success"


def test_the_watchdog_spares_a_working_agent_and_replaces_a_hung_one(service):
    pid, started = service["MainPID"], int(service["ExecMainStartTimestampMonotonic"])
    assert service["WatchdogUSec"] == "30s"
    wait_for(lambda: int(service["WatchdogTimestampMonotonic"]) > started + 70e6, PATIENCE_SECONDS)
    assert service["MainPID"] == pid

    service.guest.run(f"kill -STOP {pid}")
    wait_for(lambda: service["NRestarts"] == "1" and service["SubState"] == "running", 300)
    assert "Watchdog timeout" in service.journal
    assert service["MainPID"] != pid
    service.scrape_with(gpus=2)


def test_reload_applies_a_good_file_and_fails_on_a_bad_one(service):
    pid = service["MainPID"]
    service.guest.write(CONFIG, "intervl: 2s")
    assert service.guest.attempt("systemctl reload accelscope").returncode != 0
    wait_for(lambda: "unknown key 'intervl'" in service.journal)

    service.guest.write(CONFIG, "histograms: {power: {edges: [333]}}")
    service.guest.run("systemctl reload accelscope")
    service.guest.scrape_when(URL, lambda s: s.all("device_power_samples_watts_bucket", le="333.0"))
    assert service["MainPID"] == pid


def test_a_bad_config_fails_the_start_and_is_not_retried(service):
    service.guest.write(CONFIG, "intervl: 2s")
    assert service.guest.attempt("systemctl restart accelscope").returncode != 0
    assert (service["ExecMainStatus"], service["SubState"]) == ("2", "failed")


def test_it_may_open_nvidias_devices_and_no_others_though_the_driver_is_not_yet_loaded(service):
    service.guest.run("cd /dev; mknod -m666 nvidiactl c 195 255; mknod -m666 other c 194 255")
    ours, other = service.sandboxed("true <>/dev/nvidiactl; true <>/dev/other").splitlines()
    assert "No such device" in ours
    assert "not permitted" in other


def test_the_kernel_log_needs_its_drop_in(service):
    assert lacks_kernel_log(service.scrape_with(gpus=2))
    service.add("kernel-log")
    assert not lacks_kernel_log(service.scrape_with(gpus=2))


def test_other_users_processes_need_their_drop_in(service):
    read = "cat /proc/1/cgroup"
    assert "init.scope" not in service.sandboxed(read)
    service.add("processes")
    assert "init.scope" in service.sandboxed(read)


def test_rapl_needs_its_drop_in_which_takes_the_access_back(service):
    with made_up_rapl(service.guest):
        service.guest.run("systemctl restart accelscope")
        assert "Permission denied" in service.sandboxed(f"cat {COUNTER}")
        service.add("rapl")
        service.guest.scrape_when(URL, has_rapl)
        service.guest.run("systemctl stop accelscope")
        assert service.guest.run(f"stat --format='%G %a' {COUNTER}") == "root 400"


def test_root_can_pause_and_resume_it(service):
    service.scrape_with(gpus=2)
    for command, paused in ("pause", 2), ("resume", 0):
        service.guest.run(
            f"/opt/accelscope/bin/accelscope {command} --control.directory /run/accelscope"
        )
        service.guest.scrape_when(URL, lambda scrape, paused=paused: paused_gpus(scrape) == paused)
