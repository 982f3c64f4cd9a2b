{{- $dashboard := (.Values.monitoring).dashboard }}
{{- if ($dashboard).enabled }}
{{- $name := include "podherd.name" . }}
{{- /* Grafana wants a UID and a title that no other release's dashboard has, and its sidecar a file name. */}}
{{- $release := printf "%s/%s" .Release.Namespace $name }}
{{- $board := .Files.Get "files/dashboard.json" | mustFromJson }}
{{- $_ := set $board "uid" (print "podherd-" (sha256sum $release | trunc 12)) }}
{{- $_ := set $board "title" (printf "podherd (%s)" $release) }}
{{- range $board.templating.list }}
{{- $own := get (dict "namespace" $.Release.Namespace "job" $name) .name }}
{{- if $own }}{{ $_ := set . "current" (dict "text" $own "value" $own) }}{{ end }}
{{- end }}
{{- $labels := merge (dict) ($dashboard.labels | default dict) (dict "grafana_dashboard" "1") }}
{{- $suffix := empty $dashboard.namespace | ternary "-dashboard" (print "-dashboard." .Release.Namespace) }}
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "podherd.metadataWith" (dict "root" . "suffix" $suffix "namespace" $dashboard.namespace
    "labels" $labels "annotations" $dashboard.annotations) | nindent 2 }}
data:
  {{ $board.uid }}.json: {{ toRawJson $board | quote }}
{{- end }}
