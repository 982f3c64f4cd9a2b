image:
  # Build it from deploy/Dockerfile, and push it to a registry of yours.
  repository: ""
  # By default, the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
  pullSecrets: []

replicas: 2

# Confines podherd, and its permissions, to these namespaces. It then does not drain.
namespaces: []

# Each grants podherd the permissions that it needs, and no others. With none that changes
# the cluster, podherd runs read-only.
features:
  # The node's address, zone and type in each task, and verdicts for deleted nodes.
  placement: true
  # The UI URL of Spark drivers.
  sparkUi: true
  # States and verdicts for Jobs, and the Job's reason for a pod that it deletes.
  jobs: true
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

auth:
  # Off, anyone who can reach the Service can use every feature above.
  enabled: true
  audiences: []

tls:
  enabled: true
  # A kubernetes.io/tls Secret, such as cert-manager keeps. By default the chart makes one,
  # with a CA of its own in ca.crt.
  secretName: ""
  # A Secret whose ca.crt signs callers' certificates.
  clientCaSecretName: ""

storage:
  # Off, verdicts survive a container's restart, but not the pod's replacement.
  enabled: true
  size: 2Gi
  storageClassName: ""

# A PostgreSQL that the replicas share, so that they agree on every verdict: see docs/store.md.
# What their volumes hold is imported once.
store:
  # A Secret with the database's URL. All its keys are mounted in /etc/podherd/store, so the URL
  # can name one, as in sslrootcert=/etc/podherd/store/ca.crt.
  secretName: ""
  urlKey: url

rbac:
  # Off, an administrator grants the few cluster-wide permissions: see docs/deploy.md.
  createClusterRole: true

# More of podherd's configuration file: see docs/configuration.md.
config: {}

resources:
  requests:
    cpu: 100m
    memory: 256Mi

podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
