# Stands in for the Prometheus Operator: the configuration for a ServiceMonitor.

def keep($name; $value): {action: "keep", source_labels: ["__meta_kubernetes_\($name)"], regex: $value};
def copy($name; $target): {source_labels: ["__meta_kubernetes_\($name)"], target_label: $target};

. as $monitor | {
  global: {evaluation_interval: "1s"},
  rule_files: ["rules.json"],
  scrape_configs: [.spec.endpoints[] | {
    job_name: "serviceMonitor",
    scrape_interval: .interval,
    metrics_path: .path,
    honor_labels: (.honorLabels // false),
    kubernetes_sd_configs: [{role: "endpoints", kubeconfig_file: $kubeconfig, namespaces: {names: [$monitor.metadata.namespace]}}],
    relabel_configs: [
      ($monitor.spec.selector.matchLabels | to_entries[] | keep("service_label_\(.key | gsub("\\W"; "_"))"; .value)),
      keep("endpoint_port_name"; .port),
      copy("namespace"; "namespace"), copy("service_name"; "job"), copy("service_name"; "service"), copy("pod_name"; "pod"),
      # Many installations add these two, which podherd has as well.
      copy("pod_node_name"; "node"), {target_label: "cluster", replacement: "of-the-target"}
    ]
  }]
}
