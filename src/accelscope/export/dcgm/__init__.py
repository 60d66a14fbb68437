"""The store's readings under dcgm-exporter's names. Imported only with `dcgm.enabled`."""
