apiVersion: 1
providers:
  - name: accelscope
    folder: accelscope
    type: file
    options:
      path: /etc/grafana/dashboards
