{{- $name := include "podherd.name" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "podherd.metadata" . | nindent 2 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "podherd.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "podherd.labels" . | nindent 8 }}
      annotations:
        checksum/config: {{ include "podherd.config" . | sha256sum }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ $name }}
      # A Service named podherd would otherwise set PODHERD_* variables.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: podherd
          image: {{ required "set image.repository to an image built from deploy/Dockerfile" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [serve, --config, /etc/podherd/config/config.yaml]
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: admin, containerPort: 50052}
          readinessProbe:
            httpGet: {path: /ready, port: admin}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /live, port: admin}
            timeoutSeconds: 5
            failureThreshold: 6
          resources: {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: data, mountPath: /var/lib/podherd}
            - {name: config, mountPath: /etc/podherd/config}
            {{- if .Values.tls.enabled }}
            - {name: tls, mountPath: /etc/podherd/tls}
            {{- end }}
            {{- if .Values.tls.clientCaSecretName }}
            - {name: client-ca, mountPath: /etc/podherd/client-ca}
            {{- end }}
            {{- if (.Values.store).secretName }}
            - {name: store, mountPath: /etc/podherd/store}
            {{- end }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- if .Values.tls.enabled }}
        - {name: tls, secret: {secretName: {{ .Values.tls.secretName | default $name }}}}
        {{- end }}
        {{- with .Values.tls.clientCaSecretName }}
        - {name: client-ca, secret: {secretName: {{ . }}, items: [{key: ca.crt, path: ca.crt}]}}
        {{- end }}
        {{- with (.Values.store).secretName }}
        - {name: store, secret: {secretName: {{ quote . }}}}
        {{- end }}
        {{- if not .Values.storage.enabled }}
        - {name: data, emptyDir: {}}
        {{- end }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "podherd.selector" . | nindent 14 }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity: {{ toJson .Values.affinity }}
      priorityClassName: {{ quote .Values.priorityClassName }}
  {{- if .Values.storage.enabled }}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.storageClassName }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ .Values.storage.size }}}
  {{- end }}
