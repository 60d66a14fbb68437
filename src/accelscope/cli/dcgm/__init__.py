"""dcgm-exporter's command line. Imported only when that command runs."""
