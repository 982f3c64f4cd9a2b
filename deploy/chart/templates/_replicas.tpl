{{/*
How many replicas run. Replicas with a data directory each disagree after a fault, so the chart runs one, or several
on PostgreSQL. Chart 0.2 ran two with a volume each, and an upgrade must not drop the second one's verdicts unasked.
*/}}

{{/* The number of replicas, or an error that names the ways on. */}}
{{- define "podherd.replicas" -}}
{{- $store := (include "podherd.config" . | fromYaml).store | default dict -}}
{{- $isShared := or $store.url_file $store.url -}}
{{- $hasOwnData := include "podherd.data" . -}}
{{- $isChosen := not (kindIs "invalid" .Values.replicas) -}}
{{- $before := include "podherd.replicasBefore" . | int -}}

{{- $replicas := 2 -}}
{{- if $isChosen -}}
  {{- $replicas = int .Values.replicas -}}
{{- else if and $isShared $hasOwnData -}}
  {{- $replicas = int (max $before 1) -}}
{{- else if not $isShared -}}
  {{- $replicas = 1 -}}
{{- end -}}

{{- if not $isShared -}}
  {{- if gt $replicas 1 -}}
    {{- fail (printf "replicas=%d needs PostgreSQL: replicas that keep their own verdicts disagree after a fault. %s"
      $replicas (include "podherd.waysOn" $replicas)) -}}
  {{- else if and (gt $before 1) (not $isChosen) -}}
    {{- fail (printf "this release has %d replicas that keep their own verdicts, and the chart now runs one. %s"
      $before (include "podherd.waysOn" $before)) -}}
  {{- end -}}
{{- else if and .Values.storage.enabled (.Values.store).importVolumes $before (ne $replicas $before) -}}
  {{- /* With fewer, a volume is left out. With more, a replica that saw nothing could store its guesses first. */ -}}
  {{- fail (printf "store.importVolumes needs replicas=%d, one for each volume. Change the number once the volumes are gone"
    $before) -}}
{{- end -}}
{{- $replicas -}}
{{- end }}

{{/* Takes the number of replicas. */}}
{{- define "podherd.waysOn" -}}
There are two ways on (see docs/deploy.md):
  - Share one PostgreSQL. Put its URL in a Secret, and set store.secretName=SECRET. A release that has volumes keeps
    all their verdicts with store.secretName=SECRET,store.importVolumes=true,replicas={{ . }}
  - Run one replica: set replicas=1. Verdicts that only the other replicas have are then no longer served.
{{- end }}

{{/* How many replicas the release has in the cluster; where it runs none, how many have left a volume. */}}
{{- define "podherd.replicasBefore" -}}
{{- $name := include "podherd.name" . -}}
{{- $count := ((lookup "apps/v1" "StatefulSet" .Release.Namespace $name).spec).replicas | int -}}
{{- if not $count -}}
  {{- range (lookup "v1" "PersistentVolumeClaim" .Release.Namespace "").items -}}
    {{- if regexMatch (printf "^data-%s-[0-9]+$" (regexQuoteMeta $name)) .metadata.name -}}
      {{- $count = add1 $count -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- $count -}}
{{- end }}

{{/*
The annotations of the volume's template, as YAML. They can't change, which makes them the stop for tools that only
render the chart, where `lookup` sees nothing: unless `replicas` is set, the API server refuses to put this StatefulSet
in the place of one from chart 0.2. For the same reason, the text must stay as it is.
*/}}
{{- define "podherd.claimAnnotations" -}}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace (include "podherd.name" .) -}}
{{- if $running -}}
  {{- range $running.spec.volumeClaimTemplates }}{{ with .metadata.annotations }}{{ toYaml . }}{{ end }}{{ end -}}
{{- else if kindIs "invalid" .Values.replicas -}}
podherd.dev/one-replica: >-
  If this stops an upgrade from two replicas, either keep the verdicts of both in PostgreSQL, with
  store.secretName, store.importVolumes=true and replicas=2, or keep only those of the first, with replicas=1.
{{- end -}}
{{- end }}
