{{- if and .Values.tls.enabled (not .Values.tls.secretName) }}
{{- $name := include "podherd.name" . }}
{{- /* Clients trust this CA, so an upgrade keeps it. */}}
{{- $data := (lookup "v1" "Secret" .Release.Namespace $name).data }}
{{- if not $data }}
{{- $host := printf "%s.%s" $name .Release.Namespace }}
{{- $ca := genCA (print $name "-ca") 3650 }}
{{- $names := list $name $host (print $host ".svc") (print $host ".svc.cluster.local") "localhost" }}
{{- $server := genSignedCert $name (list "127.0.0.1" "::1") $names 3650 $ca }}
{{- $data = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $server.Cert) "tls.key" (b64enc $server.Key) }}
{{- end }}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata: {{- include "podherd.metadata" . | nindent 2 }}
data: {{- toYaml $data | nindent 2 }}
{{- with get $data "ca.crt" }}
---
# For clients, who should not have to read the Secret with the server's key.
apiVersion: v1
kind: ConfigMap
metadata: {{- include "podherd.metadataWith" (dict "root" $ "suffix" "-ca") | nindent 2 }}
data:
  ca.crt: {{ b64dec . | quote }}
{{- end }}
{{- end }}
