apiVersion: v1
kind: Service
metadata: {{- include "podherd.metadata" . | nindent 2 }}
spec:
  selector: {{- include "podherd.selector" . | nindent 4 }}
  # A resume token only works on the replica that issued it.
  sessionAffinity: ClientIP
  ports:
    - {name: {{ ternary "tls" "grpc" .Values.tls.enabled }}, port: 50051, targetPort: grpc}
    - {name: http-admin, port: 50052, targetPort: admin}
