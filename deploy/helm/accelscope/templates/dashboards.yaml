{{- if .Values.dashboards.enabled }}
{{- $files := .Files.Glob "files/dashboards/*.json" }}
{{- if not $files }}
{{- fail "files/dashboards has no dashboards" }}
{{- end }}
{{- range $path, $_ := $files }}
{{- $name := base $path | trimSuffix ".json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accelscope.metadata" (list $ (printf "-dashboard-%s" $name) $.Values.dashboards.labels) | nindent 2 }}
  {{- with $.Values.dashboards.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{- /* Grafana's sidecar writes every chart's keys into one folder. */}}
  accelscope-{{ $name }}.json: {{ $.Files.Get $path | toJson }}
{{- end }}
{{- end }}
