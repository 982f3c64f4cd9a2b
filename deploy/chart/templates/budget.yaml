{{- /* A lone replica has no other to wait for, so nothing may hold up a drain of its node. */}}
{{- if gt (include "podherd.replicas" . | int) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "podherd.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "podherd.selector" . | nindent 6 }}
{{- end }}
