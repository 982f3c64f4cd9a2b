# A pod template in which the busybox image runs the host's JDK and Spark.
# $container names Spark's container, $work has the entry point, and the arguments are the directories to mount.

[$ARGS.positional | unique | to_entries[] | {name: "host-\(.key)", path: .value}] as $mounts
| {
  apiVersion: "v1",
  kind: "Pod",
  spec: {
    # The API server listens on the node's loopback only.
    hostNetwork: true,
    containers: [{
      name: $container,
      command: ["\($work)/entrypoint"],
      env: [
        {name: "JAVA_HOME", value: env.JAVA_HOME},
        {name: "SPARK_HOME", value: env.SPARK_HOME},
        {name: "SPARK_LOCAL_IP", valueFrom: {fieldRef: {fieldPath: "status.podIP"}}}
      ],
      volumeMounts: [
        ($mounts[] | {name, mountPath: .path, readOnly: true}),
        {name: "account", mountPath: "/var/run/secrets/kubernetes.io/serviceaccount"}
      ]
    }],
    volumes: [
      ($mounts[] | {name, hostPath: {path}}),
      # The cluster runs without the admission plug-in that would add this.
      {name: "account", projected: {sources: [{serviceAccountToken: {path: "token"}}, {configMap: {name: "kube-root-ca.crt"}}]}}
    ]
  }
}
