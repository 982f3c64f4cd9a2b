apiVersion: v1
kind: ConfigMap
metadata: {{- include "podherd.metadata" . | nindent 2 }}
data:
  config.yaml: | {{- include "podherd.config" . | nindent 4 }}
