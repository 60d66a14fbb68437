{{- if .Values.statsd.enabled }}
apiVersion: v1
kind: Service
metadata:
  {{- include "accelscope.metadata" (list . "-statsd" dict) | nindent 2 }}
spec:
  selector:
    {{- include "accelscope.selector" . | nindent 4 }}
  # A latency belongs beside the power of the GPUs that served it.
  internalTrafficPolicy: Local
  ports:
    - {name: statsd, port: {{ .Values.statsd.port }}, targetPort: statsd, protocol: UDP}
{{- end }}
