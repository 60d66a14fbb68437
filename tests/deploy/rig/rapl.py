"""A RAPL counter in the guest's /sys, whose emulated CPU has none."""

from contextlib import contextmanager

_ZONE = "/sys/devices/virtual/powercap/intel-rapl/intel-rapl:0"
COUNTER = f"{_ZONE}/energy_uj"


@contextmanager
def made_up_rapl(guest):
    """Only root can read it, as on a real machine. It rises by a joule a second."""
    guest.write("/opt/count", f"while sleep 1; do echo $((n += 1000000)) 1<>{COUNTER}; done")
    guest.run(f"""
        mount -t tmpfs -o mode=755 made-up /sys/devices/virtual
        mount -t tmpfs -o mode=755 made-up /sys/class
        mkdir -p {_ZONE} /sys/class/powercap
        ln -sr {_ZONE} /sys/class/powercap
        echo package-0 > {_ZONE}/name
        echo 262143328850 > {_ZONE}/max_energy_range_uj
        echo 0 | install -m400 /dev/stdin {COUNTER}
        systemd-run --unit=count sh /opt/count
    """)
    try:
        yield
    finally:
        guest.run("systemctl stop count; umount /sys/class /sys/devices/virtual")
