{{/* At most 56 characters, so that the StatsD Service's name fits in 63. */}}
{{- define "accelscope.name" -}}
{{- $name := ternary .Release.Name (printf "%s-accelscope" .Release.Name) (contains "accelscope" .Release.Name) -}}
{{- .Values.fullnameOverride | default $name | replace "." "-" | trunc 56 | trimAll "-" -}}
{{- end }}

{{- define "accelscope.selector" -}}
app.kubernetes.io/name: accelscope
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes the root and the user's labels. Ours win, so that no label can break the selector. */}}
{{- define "accelscope.labels" -}}
{{- $root := index . 0 -}}
{{- $ours := include "accelscope.selector" $root | fromYaml -}}
{{- $_ := set $ours "app.kubernetes.io/version" $root.Chart.AppVersion -}}
{{- $_ = set $ours "app.kubernetes.io/managed-by" $root.Release.Service -}}
{{- merge $ours (index . 1 | default dict) | toYaml -}}
{{- end }}

{{/* Takes the root, a suffix for the name, and the user's labels. */}}
{{- define "accelscope.metadata" -}}
{{- $root := index . 0 -}}
name: {{ printf "%s%s" (include "accelscope.name" $root) (index . 1) | quote }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "accelscope.labels" (list $root (index . 2)) | nindent 2 }}
{{- end }}

{{- define "accelscope.probe" -}}
httpGet:
  path: {{ index . 1 }}
  port: metrics
  scheme: {{ ternary "HTTPS" "HTTP" (index . 0).Values.webConfig.tls }}
timeoutSeconds: 10
{{- end }}
