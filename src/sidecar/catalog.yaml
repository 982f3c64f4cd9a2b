# The built-in sidecars. docs/sidecars.md explains the fields.
#
# A match makes a container not a task's main one, so list an image only if it can do no work of its own.
# One that holds none of the task's data, such as a proxy, has a `flush_time` of 0s.

- name: istio
  flush_time: 0s
  containers: [istio-proxy]
  images: ["*/proxyv2"]
  stop_last: true
  http:
    port: 15020
    path: /quitquitquit
    port_from:
      - flag:statusPort
      - annotation:status.sidecar.istio.io/port
      - annotation:proxy.istio.io/config#statusPort
      - env:PROXY_CONFIG#statusPort
    hint: the status port must not be 0, and one that only the mesh config sets must be named in podherd.dev/quit-ports
  exec: [pilot-agent, request, "--debug-port={port}", POST, quitquitquit]

- name: linkerd
  flush_time: 0s
  containers: [linkerd-proxy]
  images: ["*/linkerd/proxy"]
  stop_last: true
  http:
    port: 4191
    path: /shutdown
    port_from: ["port:linkerd-admin", "annotation:config.linkerd.io/admin-port"]
    hint: "create the pod with the annotation config.linkerd.io/proxy-admin-shutdown: enabled"

# Version 1 has no quit endpoint. It comes first, since it often has one of version 2's container names.
- name: cloud-sql-proxy-v1
  flush_time: 0s
  images: ["*/gce-proxy"]
  signal: TERM

- name: cloud-sql-proxy
  flush_time: 0s
  containers: [cloud-sql-proxy, cloudsql-proxy]
  images: ["*/cloud-sql-proxy"]
  http:
    port: 9091
    path: /quitquitquit
    port_from: ["flag:admin-port", "env:CSQL_PROXY_ADMIN_PORT"]
    hint: start the proxy, version 2 or later, with the flag --quitquitquit

- name: alloydb-auth-proxy
  flush_time: 0s
  containers: [alloydb-auth-proxy, alloydb-proxy]
  images: ["*/alloydb-auth-proxy"]
  http:
    port: 9091
    path: /quitquitquit
    port_from: ["flag:admin-port", "env:ALLOYDB_PROXY_ADMIN_PORT"]
    hint: start the proxy with the flag --quitquitquit

- name: vault-agent
  flush_time: 0s
  containers: [vault-agent]
  http:
    port: 8200
    path: /agent/v1/quit
    port_from: ["annotation:vault.hashicorp.com/agent-cache-listener-port"]
    hint: >-
      create the pod with the annotation vault.hashicorp.com/agent-enable-quit: "true",
      or set agent_api.enable_quit in the agent's listener

- name: dapr
  flush_time: 0s
  containers: [daprd]
  images: ["*/daprd"]
  http:
    port: 3500
    path: /v1.0/shutdown
    port_from: ["flag:dapr-http-port", "port:dapr-http"]
    hint: podherd sends no API token, so create the pod without the annotation dapr.io/api-token-secret

- name: consul-dataplane
  flush_time: 0s
  containers: [consul-dataplane, "consul-dataplane-*"]
  images: ["*/consul-dataplane"]
  stop_last: true
  # It answers at once, and exits after a grace period that Consul's chart sets to 30 s.
  exit_timeout: 60s
  http:
    # The program's own default. The injector passes 20600 by the flag.
    port: 20300
    path: /graceful_shutdown
    port_from: ["flag:graceful-port", "env:DP_GRACEFUL_PORT"]
    path_from: ["flag:graceful-shutdown-path", "env:DP_GRACEFUL_SHUTDOWN_PATH"]

- name: kuma
  flush_time: 0s
  containers: [kuma-sidecar]
  images: ["*/kuma-dp"]
  stop_last: true
  http:
    port: 9901
    path: /quitquitquit
    port_from: ["annotation:kuma.io/envoy-admin-port"]
    hint: Envoy's admin interface must be on a TCP port; from Kuma 2.14 it is on a Unix socket by default

- name: app-mesh
  flush_time: 0s
  images: ["*/aws-appmesh-envoy"]
  stop_last: true
  http:
    port: 9901
    path: /quitquitquit
    port_from: ["env:ENVOY_ADMIN_ACCESS_PORT"]

- name: envoy
  flush_time: 0s
  containers: [envoy, envoy-sidecar]
  stop_last: true
  http:
    port: 9901
    path: /quitquitquit
    port_from: ["port:envoy-admin", "port:admin"]
    hint: set admin.address in Envoy's bootstrap config, and name a port other than 9901 in podherd.dev/quit-ports

# GKE's driver tells it to exit once all the pod's other containers have ended. A signal does not end it.
- name: gcsfuse
  containers: [gke-gcsfuse-sidecar]
  images: ["*/gcs-fuse-csi-driver-sidecar-mounter"]
  exits_by_itself: true

# The rest have no quit endpoint.

- name: gcsfuse-prefetch
  flush_time: 0s
  containers: [gke-gcsfuse-metadata-prefetch]
  signal: TERM

- name: opentelemetry-collector
  containers: [otc-container]
  signal: TERM

- name: opentelemetry-agent
  containers: [opentelemetry-auto-instrumentation]
  images: ["*/autoinstrumentation-go"]
  signal: TERM

- name: jaeger-agent
  containers: [jaeger-agent]
  images: ["*jaegertracing/jaeger-agent"]
  signal: TERM

- name: datadog-agent
  containers: [datadog-agent-injected]
  signal: TERM

- name: xray-daemon
  containers: [xray-daemon]
  images: ["*/aws-xray-daemon"]
  signal: TERM

- name: linkerd-debug
  flush_time: 0s
  containers: [linkerd-debug]
  signal: TERM

- name: osm-healthcheck
  flush_time: 0s
  containers: [osm-healthcheck]
  signal: TERM

- name: aws-sigv4-proxy
  flush_time: 0s
  containers: [sidecar-aws-sigv4-proxy]
  images: ["*/aws-sigv4-proxy"]
  signal: TERM

- name: azure-workload-identity
  flush_time: 0s
  containers: [azwi-proxy]
  images: ["*/workload-identity/proxy"]
  signal: TERM

- name: secretless-broker
  flush_time: 0s
  images: ["*cyberark/secretless-broker"]
  signal: TERM

- name: telepresence
  flush_time: 0s
  containers: [traffic-agent]
  signal: TERM
