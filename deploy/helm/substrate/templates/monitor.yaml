{{- if .Values.podMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ quote .Release.Name }}
  labels: {{ toJson .Values.podMonitor.labels }}
spec:
  jobLabel: app.kubernetes.io/name # the alerts look for the job `substrate`
  selector:
    matchLabels: {{- include "substrate.labels" (list . "node") | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      path: /metrics
      interval: 15s
      authorization:
        credentials: {name: {{ quote .Values.podMonitor.secret }}, key: key}
{{- end }}
