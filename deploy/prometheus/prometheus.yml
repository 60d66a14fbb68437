# Classic histograms are always kept, and the dashboards and rules need no others. For native ones
# too: before Prometheus 3.8, start it with --enable-feature=native-histograms; from 3.8, uncomment
# scrape_native_histograms, which earlier versions refuse.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files:
  - recording.yml
  - alerts.yml

scrape_configs:
  - job_name: accelscope
    # scrape_native_histograms: true
    always_scrape_classic_histograms: true
    static_configs:
      - targets: ["accelscope:10090"]
