apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "podherd.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "podherd.selector" . | nindent 6 }}
