{{- if and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- $name := include "podherd.name" . }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "podherd.metadata" . | nindent 2 }}
{{- /* Clients trust this CA, so an upgrade keeps it. */}}
{{- with lookup "v1" "Secret" .Release.Namespace $name }}
data: {{- toYaml .data | nindent 2 }}
{{- else }}
{{- $host := printf "%s.%s" $name $.Release.Namespace }}
{{- $ca := genCA (print $name "-ca") 3650 }}
{{- $names := list $name $host (print $host ".svc") (print $host ".svc.cluster.local") "localhost" }}
{{- $server := genSignedCert $name (list "127.0.0.1") $names 3650 $ca }}
data:
  ca.crt: {{ b64enc $ca.Cert }}
  tls.crt: {{ b64enc $server.Cert }}
  tls.key: {{ b64enc $server.Key }}
{{- end }}
{{- end }}
