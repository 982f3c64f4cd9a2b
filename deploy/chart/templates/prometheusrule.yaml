{{- $settings := (.Values.monitoring).prometheusRule }}
{{- if ($settings).enabled }}
{{- $group := first (.Files.Get "files/alerts.yaml" | fromYaml).groups }}
{{- $release := printf "job=%q, namespace=%q" (include "podherd.name" .) .Release.Namespace }}
{{- $overrides := deepCopy ($settings.overrides | default dict) }}
{{- $rules := list }}
{{- range $rule := $group.rules }}
{{- $override := get $overrides .alert | default dict }}
{{- $_ := unset $overrides .alert }}
{{- $_ := mustMergeOverwrite $rule (pick $override "for" "expr") }}
{{- $_ := mustMergeOverwrite .labels ($settings.alertLabels | default dict) (pick $override "severity") }}
{{- $_ := set $rule "expr" (replace "job=\"podherd\"" $release .expr) }}
{{- if dig "enabled" true $override }}
{{- $rules = append $rules $rule }}
{{- end }}
{{- end }}
{{- with keys $overrides }}
{{- fail (print "monitoring.prometheusRule.overrides: there is no alert " (sortAlpha . | join ", ")) }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "podherd.metadataWith" (dict "root" . "labels" $settings.labels) | nindent 2 }}
spec:
  groups:
    - name: {{ $group.name }}
      rules: {{- toYaml $rules | nindent 8 }}
{{- end }}
