{{- $config := .Values.config | default dict }}
{{- /* The pod's flags would silently beat these. */}}
{{- range $key, $value := dict "web.listen_address" "port" "web.config_file" "webConfig" "statsd.listen_udp" "statsd" }}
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
