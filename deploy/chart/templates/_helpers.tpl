{{/*
`helm upgrade --reuse-values` does not read values.yaml, so every value that the first release lacked can be
absent. Read those as (.Values.section).key, and let absence mean their default.
*/}}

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

{{/* Metadata with more of it: takes `root`, and any of `suffix`, `namespace`, `labels` and `annotations`. */}}
{{- define "podherd.metadataWith" -}}
name: {{ include "podherd.name" .root }}{{ .suffix }}
namespace: {{ .namespace | default .root.Release.Namespace | quote }}
labels: {{- merge (include "podherd.labels" .root | fromYaml) (.labels | default dict) | toYaml | nindent 2 }}
{{- with .annotations }}
annotations: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{- define "podherd.image" -}}
{{- $repository := required "set image.repository to where you have pushed podherd's image" .Values.image.repository -}}
{{- $tag := .Values.image.tag | default .Chart.AppVersion -}}
{{- /* Helm keeps numbers as floats, which print with an exponent. */ -}}
{{ $repository }}:{{ kindIs "string" $tag | ternary $tag (int64 $tag) }}{{ with .Values.image.digest }}@{{ . }}{{ end }}
{{- end }}

{{/* Takes a list of defaults and overrides. `merge` would skip an override that is false, 0 or null. */}}
{{- define "podherd.override" -}}
{{- $result := first . -}}
{{- range $key, $value := last . -}}
{{- $_ := set $result $key $value -}}
{{- if kindIs "invalid" $value }}{{ $_ := unset $result $key }}{{ end -}}
{{- end -}}
{{- toYaml $result -}}
{{- end }}

{{/* What holds the data directory: "claim", "emptyDir", or nothing where the store has taken its place. */}}
{{- define "podherd.data" -}}
{{- if not (.Values.store).secretName -}}
{{- empty .Values.storage.enabled | ternary "emptyDir" "claim" -}}
{{- else if and .Values.storage.enabled .Values.store.importVolumes -}}
claim
{{- end -}}
{{- end }}

{{/* The features as they apply together, as YAML. */}}
{{- define "podherd.features" -}}
{{- $on := deepCopy .Values.features -}}
{{- $_ := set $on "drain" (and $on.drain (empty .Values.namespaces)) -}}
{{- $_ := set $on "drainPastBudgets" (and $on.drain $on.drainPastBudgets) -}}
{{- $_ := set $on "markNodes" (and $on.drain $on.markNodes) -}}
{{- $_ := set $on "sidecars" (or $on.sidecars $on.sidecarExec $on.autoShutdownSidecars) -}}
{{- $_ := set $on "logs" (or $on.logs $on.keepLogTails ((.Values.config).logs).keep_tail false) -}}
{{- $_ := set $on "protect" ((.Values.protect).enabled | default false) -}}
{{- $_ := set $on "writes" (or $on.events $on.protect $on.kill $on.sidecars $on.drain) -}}
{{- /* Unset, it does not make a read-only release write. */ -}}
{{- $_ := set $on "events" (ternary $on.events $on.writes (kindIs "bool" $on.events)) -}}
{{- toYaml $on -}}
{{- end }}

{{- define "podherd.config" -}}
{{- $on := include "podherd.features" . | fromYaml -}}
{{- $host := empty .Values.ipv6 | ternary "0.0.0.0" "[::]" -}}
{{- /* podherd takes an absent feature for on, and the chart's roles take it for off. */ -}}
{{- $features := dict -}}
{{- range list "placement" "sparkUi" "jobs" "events" "logs" "kill" "sidecars" "sidecarExec" "drain" "drainPastBudgets" "markNodes" -}}
{{- $_ := set $features (snakecase .) (get $on . | empty | not) -}}
{{- end -}}
{{- $config := dict
  "listen" (print $host ":50051")
  "admin_listen" (print $host ":50052")
  "log_format" "json"
  "read_only" (not $on.writes)
  "features" $features
  "insecure" (not (and .Values.auth.enabled .Values.tls.enabled))
  "namespaces" .Values.namespaces
  "auth" (dict "enabled" .Values.auth.enabled "audiences" .Values.auth.audiences)
  "sidecars" (dict "auto" (dict "enabled" $on.autoShutdownSidecars))
-}}
{{- if include "podherd.data" . -}}
{{- $_ := set $config "data_dir" "/var/lib/podherd" -}}
{{- end -}}
{{- if (.Values.nodes).quarantine -}}
{{- if not $on.markNodes -}}
{{- fail "nodes.quarantine needs features.markNodes=true and features.drain=true, and no `namespaces`" -}}
{{- end -}}
{{- $_ := set $config "nodes" (dict "quarantine" true) -}}
{{- end -}}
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
{{- if $on.protect -}}
{{- /* The firewall of a private GKE cluster lets the API server reach this port, which is also the kubelet's. */ -}}
{{- $protect := dict "listen" (print $host ":10250") "max_hold" (.Values.protect.max_hold | default "1h")
  "cert_file" "/etc/podherd/webhooks/tls.crt" "key_file" "/etc/podherd/webhooks/tls.key" -}}
{{- $_ := set $config "protect" $protect -}}
{{- end -}}
{{- with (.Values.store).secretName -}}
{{- $_ := set $config "store" (dict "url_file" (printf "/etc/podherd/store/%s" ($.Values.store.urlKey | default "url"))) -}}
{{- end -}}
{{- mustMergeOverwrite $config (.Values.config | default dict) | toYaml -}}
{{- end }}
