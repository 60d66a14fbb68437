import tarfile

from tests.fake_nvml import H100, Process, square
from tests.monitoring.nodes import has_rapl
from tests.support.commands import running
from tests.support.needs import data_file
from tests.workloads.node import Node


def test_eight_gpus_with_a_pod_each_and_the_host_make_at_most_2000_series(fake_nvml, tmp_path):
    with tarfile.open(data_file("host/sys.tar.gz")) as archive:
        archive.extractall(tmp_path, filter="tar")
    node = Node(tmp_path)
    for name in ("stat", "meminfo", "loadavg", "diskstats", "net", "pressure"):
        (node.proc / name).symlink_to(f"/proc/{name}")
    for number in range(8):
        gpu = fake_nvml.add(H100, power=square(100, 650, hertz=5))
        gpu.run(Process(node.pod("team", f"worker-{number}"), 90))
    env = fake_nvml.env | node.env | {"ACCELSCOPE_HOST_ENABLED": "true"}
    last_of_a_gpu = "device_nvlink_links", "device_power_ramp_watts_per_second_count"
    last_of_a_gpu += "device_pcie_receive_bytes_total", "device_utilization_samples_ratio_count"
    last_of_a_gpu += "workload_energy_joules_total", "workload_busy_seconds_total"
    with running(f"--path.sysfs={tmp_path}/sys", env=env) as agent:
        scrape = agent.scrape_when(
            lambda it: (
                has_rapl(it, tmp_path / "sys")
                and it.all("host_sensor_temperature_celsius")
                and all(len(it.all(name)) == 8 for name in last_of_a_gpu)
            )
        )
    of_gpus = sum("uuid" in sample.labels for sample in scrape.samples)
    of_pods = sum("pod" in sample.labels for sample in scrape.samples)
    print(f"{len(scrape.samples)} series: {of_gpus - of_pods} of the GPUs, {of_pods} of their pods")
    assert len(scrape.samples) <= 2000
