"""The metrics in which the ingest describes itself."""

from accelscope.model.metrics import counter, gauge

DATAGRAMS = counter(
    "ingest_datagrams_total", "Datagrams read. transport is udp or unixgram.", "transport"
)
KERNEL_DROPPED = counter(
    "ingest_kernel_dropped_datagrams_total",
    "UDP datagrams that the kernel dropped because the receive buffer was full.",
)
SAMPLES = counter("ingest_samples_total", "Values taken from applications, before sample rates.")
REJECTED = counter(
    "ingest_rejected_total", "Lines, records and values that were refused.", "reason"
)
CLIENT_DROPPED = counter(
    "ingest_client_dropped_samples_total", "Values that accelscope.client says it gave up on."
)
SERIES = gauge("ingest_series", "Applications' series as text shows them, buckets included.")
SERIES_LIMIT = gauge("ingest_series_limit", "The most series that applications may have.")
EXPIRED = counter("ingest_expired_series_total", "Series that were removed for being idle.")
