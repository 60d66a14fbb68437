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

{{/* The XLA parser must meet its own limit first: the container's would kill the agent with it. */}}
{{- define "accelscope.resources" -}}
{{- $resources := deepCopy .Values.resources -}}
{{- $limit := get ($resources.limits | default dict) "memory" -}}
{{- if and .Values.xla.enabled $limit -}}
{{- if not (regexMatch "^[1-9][0-9]*[MG]i$" (toString $limit)) -}}
{{- fail "with xla.enabled, give resources.limits.memory as a whole number of Mi or Gi" -}}
{{- end -}}
{{- $mib := regexFind "[0-9]+" $limit | mul (ternary 1024 1 (hasSuffix "Gi" $limit)) -}}
{{- $_ := set $resources.limits "memory" (printf "%dMi" (add $mib (int .Values.xla.maxMemoryMib))) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

{{- define "accelscope.probe" -}}
httpGet:
  path: {{ index . 1 }}
  port: metrics
  scheme: {{ ternary "HTTPS" "HTTP" (index . 0).Values.webConfig.tls }}
timeoutSeconds: 10
{{- end }}
