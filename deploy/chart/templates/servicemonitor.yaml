{{- $monitor := (.Values.monitoring).serviceMonitor }}
{{- if ($monitor).enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata: {{- include "podherd.metadataWith" (dict "root" . "labels" $monitor.labels) | nindent 2 }}
spec:
  selector:
    matchLabels: {{- include "podherd.selector" . | nindent 6 }}
  endpoints:
    - port: http-admin
      path: /metrics
      # podherd's `cluster` and `node` name what it watches and drains. Target labels of those names must not displace them.
      honorLabels: true
      {{- with $monitor.interval }}
      interval: {{ . }}
      {{- end }}
      {{- with $monitor.relabelings }}
      relabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
      {{- with $monitor.metricRelabelings }}
      metricRelabelings: {{- toYaml . | nindent 8 }}
      {{- end }}
{{- end }}
