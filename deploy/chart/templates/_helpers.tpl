{{- define "podherd.name" -}}
{{- ternary .Release.Name (printf "%s-podherd" .Release.Name) (contains "podherd" .Release.Name) | trunc 43 | trimSuffix "-" -}}
{{- end }}

{{- define "podherd.selector" -}}
app.kubernetes.io/name: podherd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "podherd.labels" -}}
{{ include "podherd.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "podherd.metadata" -}}
name: {{ include "podherd.name" . }}
namespace: {{ .Release.Namespace | quote }}
labels: {{- include "podherd.labels" . | nindent 2 }}
{{- end }}

{{/* The features as they apply together, as YAML. */}}
{{- define "podherd.features" -}}
{{- $on := deepCopy .Values.features -}}
{{- $_ := set $on "drain" (and $on.drain (empty .Values.namespaces)) -}}
{{- $_ := set $on "drainPastBudgets" (and $on.drain $on.drainPastBudgets) -}}
{{- $_ := set $on "sidecars" (or $on.sidecars $on.sidecarExec $on.autoShutdownSidecars) -}}
{{- $_ := set $on "logs" (or $on.logs $on.keepLogTails ((.Values.config).logs).keep_tail false) -}}
{{- $_ := set $on "writes" (or $on.kill $on.sidecars $on.drain) -}}
{{- toYaml $on -}}
{{- end }}

{{- define "podherd.config" -}}
{{- $on := include "podherd.features" . | fromYaml -}}
{{- $config := dict
  "listen" "0.0.0.0:50051"
  "admin_listen" "0.0.0.0:50052"
  "data_dir" "/var/lib/podherd"
  "log_format" "json"
  "read_only" (not $on.writes)
  "insecure" (not (and .Values.auth.enabled .Values.tls.enabled))
  "namespaces" .Values.namespaces
  "auth" (dict "enabled" .Values.auth.enabled "audiences" .Values.auth.audiences)
  "sidecars" (dict "auto" (dict "enabled" $on.autoShutdownSidecars))
-}}
{{- if $on.keepLogTails -}}
{{- $_ := set $config "logs" (dict "keep_tail" true) -}}
{{- end -}}
{{- if .Values.tls.enabled -}}
{{- $tls := dict "cert_file" "/etc/podherd/tls/tls.crt" "key_file" "/etc/podherd/tls/tls.key" -}}
{{- if .Values.tls.clientCaSecretName -}}
{{- $_ := set $tls "client_ca_file" "/etc/podherd/client-ca/ca.crt" -}}
{{- end -}}
{{- $_ := set $config "tls" $tls -}}
{{- end -}}
{{- with (.Values.store).secretName -}}
{{- $_ := set $config "store" (dict "url_file" (printf "/etc/podherd/store/%s" ($.Values.store.urlKey | default "url"))) -}}
{{- end -}}
{{- mustMergeOverwrite $config .Values.config | toYaml -}}
{{- end }}
