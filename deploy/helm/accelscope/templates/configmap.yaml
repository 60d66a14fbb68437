{{- $config := .Values.config | default dict }}
{{- /* The pod's flags and variables would silently beat these. */}}
{{- $taken := dict "web.listen_address" "port" "web.config_file" "webConfig" "statsd.listen_udp" "statsd" }}
{{- if .Values.tpu.devicePlugin.enabled }}
{{- $_ := set $taken "tpu.device_plugin_address" "tpu.devicePlugin" }}
{{- end }}
{{- if .Values.xla.enabled }}
{{- $_ := merge $taken (dict "xla.watch" "xla.volume" "xla.max_memory_mib" "xla.maxMemoryMib") }}
{{- end }}
{{- range $key, $value := $taken }}
{{- $path := splitList "." $key }}
{{- if or (hasKey $config $key) (hasKey (get $config (first $path) | default dict) (last $path)) }}
{{- fail (printf "config.%s cannot be set: use the value %s" $key $value) }}
{{- end }}
{{- end }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "accelscope.metadata" (list . "" dict) | nindent 2 }}
data:
  config.yaml: {{ toPrettyJson $config | toJson }}
