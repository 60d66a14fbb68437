# Has the Prometheus Operator (0.88 or newer) scrape the sidecars in this namespace.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: accelscope-sidecars
spec:
  selector:
    matchLabels:
      accelscope: sidecar
  scrapeClassicHistograms: true
  scrapeNativeHistograms: true
  podMetricsEndpoints:
    - port: accelscope
      interval: 15s
      relabelings:
        - {action: replace, targetLabel: job, replacement: accelscope}
        # Not the node's name: each pod has its own GPU 0, and its own joules per token.
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
        - {action: replace, targetLabel: node, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # Only a workload's series name an owner. These would pass for one on every series.
        - {action: labeldrop, regex: container|endpoint|namespace|pod}
