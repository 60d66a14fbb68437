"""Applications' metrics: `listener` reads datagrams, `statsd` and `batches` parse them, and
`registry` holds the series."""
