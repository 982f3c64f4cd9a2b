clusters: [{name: east, namespaces: [batch]}]
watch: {heartbeat_interval: 1m30s, wire_format: json}
tasks: {retention: 6h, copy: {pod_labels: [team]}}
profiles:
  - name: nightly
    selectors: ["team notin (ads,web),!paused"]
    keys: ["{label:pipeline}/{annotation:run|manual}", "{cluster}/{namespace}/{pod_name}"]
    main_containers: ["w*r"]
    attributes: {url: "http://{pod_ip|none}:{service_port:ui}/{node_label:zone}"}
    stuck_after: 500ms
    cleanup: {pods: completed, after: 10m}
sidecars:
  catalog:
    - name: shipper
      images: ["*/shipper"]
      http: {port: 2020, path: /quit, port_from: ["flag:port", "env:CONFIG#port"]}
      exec: [quit, "{port}"]
