{{- with .Values.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  {{- include "accelscope.metadata" (list $ "" .labels) | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "accelscope.selector" $ | nindent 6 }}
  scrapeClassicHistograms: true
  {{- if .nativeHistograms }}
  scrapeNativeHistograms: true
  {{- end }}
  podMetricsEndpoints:
    - port: metrics
      scheme: {{ ternary "https" "http" $.Values.webConfig.tls }}
      interval: {{ .interval }}
      {{- range $key, $value := pick . "basicAuth" "honorLabels" "metricRelabelings" "tlsConfig" }}
      {{- if $value }}
      {{- dict $key $value | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      relabelings:
        - {action: replace, targetLabel: job, replacement: accelscope}
        - {action: replace, targetLabel: instance, sourceLabels: [__meta_kubernetes_pod_node_name]}
        # The agent's own pod would pass for every GPU's owner, start every series anew at each
        # rollout, and push the workloads' and applications' labels of these names aside.
        - {action: labeldrop, regex: container|endpoint|namespace|pod}
        {{- with .relabelings }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
{{- end }}
{{- end }}
