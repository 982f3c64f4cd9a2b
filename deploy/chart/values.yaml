image:
  # Where you have pushed the release's image, or one built from deploy/Dockerfile.
  repository: ""
  # By default, the chart's appVersion. Quote it: YAML reads 1.10 as the number 1.1.
  tag: ""
  # Pins the image, as sha256:HEX.
  digest: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

# By default one on a volume, and two with a `store`. More than one needs a `store`.
replicas: null

# Confines podherd, and its permissions, to these namespaces. It then does not drain.
namespaces: []

# Each grants podherd the permissions that it needs, and no others. podherd refuses one that is off,
# even where another has granted its permissions. With none that changes the cluster, it runs read-only.
features:
  # The node's address, zone and type in each task, and verdicts for deleted nodes.
  placement: true
  # The UI URL of Spark drivers.
  sparkUi: true
  # States and verdicts for Jobs and CronJobs, and the Job's reason for a pod that it deletes.
  jobs: true
  # Warning Events on failed Jobs and missed runs. Unset, it is on unless the release is otherwise read-only.
  # events: true
  # GetTaskLogs. This lets podherd read the log of every pod that it watches.
  logs: false
  # Also keep the last lines of the logs of failed tasks, in the volume or the store.
  keepLogTails: false
  # KillTask, KillJob, and the profile settings `cleanup` and `fail_stuck_start`.
  kill: true
  # ShutdownSidecar through quit endpoints.
  sidecars: true
  # Also through commands. This lets podherd exec in every pod that it watches.
  sidecarExec: false
  # Stop sidecars without being asked.
  autoShutdownSidecars: false
  # DrainNode and the calls around it.
  drain: true
  # A drain's `override_budgets`.
  drainPastBudgets: false
  # With `drain`: set the condition TasksFailing on a node whose tasks fail and do well elsewhere.
  markNodes: true

nodes:
  # Also taint such a node for a while: see docs/bad-nodes.md.
  quarantine: false

# Admission webhooks for the namespaces labelled podherd.dev/protect=true: see docs/protect.md.
protect:
  enabled: false
  # The longest that evictions from a node wait for its tasks. Keep it below your drainer's patience.
  max_hold: 1h
  # The webhooks' certificate. By default the chart makes one, and keeps it across upgrades.
  tls:
    # cert-manager issues it, and injects its CA. Choose this with a tool that only renders the chart.
    certManager: false
    # Or a Secret of yours for NAME.NAMESPACE.svc, and its CA in PEM.
    secretName: ""
    caBundle: ""

auth:
  # Off, anyone who can reach the Service can use every feature above.
  enabled: true
  audiences: []

tls:
  enabled: true
  # A kubernetes.io/tls Secret, such as cert-manager keeps. By default the chart makes one,
  # with a CA of its own, whose certificate it publishes in the ConfigMap NAME-ca.
  secretName: ""
  # A Secret whose ca.crt signs callers' certificates.
  clientCaSecretName: ""

# The replica's volume, where there is no `store`. Kubernetes lets none of these change later.
storage:
  # Off, verdicts survive a container's restart, but not the pod's replacement.
  enabled: true
  size: 2Gi
  storageClassName: ""

# A PostgreSQL that several replicas share, so that they agree on every verdict: see docs/store.md.
# They then have no volumes.
store:
  # A Secret with the database's URL. All its keys are mounted in /etc/podherd/store, so the URL
  # can name one, as in sslrootcert=/etc/podherd/store/ca.crt.
  secretName: ""
  urlKey: url
  # Keeps the volumes of a release that had no store, so that podherd imports what they hold:
  # see docs/deploy.md.
  importVolumes: false

rbac:
  # Off, an administrator grants the few cluster-wide permissions: see docs/deploy.md.
  createClusterRole: true
  # Who may reach podherd from outside the cluster, as `podherd --context` does. They may
  # port-forward to every pod in the release's namespace. For example: [{kind: Group, name: data-eng}]
  clientSubjects: []

serviceAccount:
  annotations: {}

# Listen on IPv6 as well as IPv4. An IPv6-only cluster needs it; a kernel without IPv6 refuses it.
ipv6: false

service:
  annotations: {}
  # PreferDualStack or RequireDualStack, with `ipv6`. By default, the cluster's first family.
  ipFamilyPolicy: ""

networkPolicy:
  enabled: false
  # NetworkPolicy peers that may call podherd. By default, the pods of the release's namespace. For example:
  # [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: airflow}}}]
  clients: []
  # The same for the port with /metrics.
  scrapers: []
  # The same for the webhooks' port. By default anyone, since no selector matches a managed API server.
  apiServers: []
  # NetworkPolicy egress rules. With any, podherd reaches nothing else: allow the API servers, the store and DNS.
  egress: []

# See docs/operations.md. The first two need the Prometheus Operator, and `labels` that its selectors match.
monitoring:
  serviceMonitor:
    enabled: false
    labels: {}
    # By default, Prometheus's own.
    interval: ""
    relabelings: []
    metricRelabelings: []
  prometheusRule:
    enabled: false
    labels: {}
    # Added to every alert, for routing.
    alertLabels: {}
    # Changes to the alerts of files/alerts.yaml, by name: `enabled`, `for`, `severity` or `expr`. For example:
    # {PodherdWorkStuck: {for: 1h}, PodherdRollHeld: {enabled: false}}
    overrides: {}
  # A ConfigMap labelled grafana_dashboard=1, which Grafana's sidecar loads.
  dashboard:
    enabled: false
    labels: {}
    annotations: {}
    # By default, the release's.
    namespace: ""

# More of podherd's configuration file: see docs/configuration.md.
config: {}

resources:
  requests:
    cpu: 100m
    memory: 256Mi

# Each key replaces the chart's, and null removes it. The chart's are runAsNonRoot, the RuntimeDefault
# seccompProfile, and 65532 as runAsUser, runAsGroup and fsGroup. On OpenShift, set those three to null.
podSecurityContext: {}
# The same for the container, which has no capabilities, no privilege escalation and a read-only root.
securityContext: {}

extraEnv: []
extraEnvFrom: []
extraVolumes: []
extraVolumeMounts: []

# By default the replicas prefer different nodes. An entry with no labelSelector gets the release's.
topologySpreadConstraints: []

podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
