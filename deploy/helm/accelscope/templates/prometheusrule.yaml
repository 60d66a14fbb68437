{{- if .Values.prometheusRule.enabled }}
{{- range $name := list "alerts" "recording" }}
{{- $file := printf "files/%s.yml" $name }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  {{- include "accelscope.metadata" (list $ (printf "-%s" $name) $.Values.prometheusRule.labels) | nindent 2 }}
spec:
  groups:
    {{- ($.Files.Get $file | fromYaml).groups | required (printf "%s has no rules" $file) | toYaml | nindent 4 }}
{{- end }}
{{- end }}
