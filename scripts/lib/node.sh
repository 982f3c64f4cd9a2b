# shellcheck shell=bash
# containerd, a kubelet and the scheduler. Only for use inside the sandbox.

start_containerd() {
  local dir=$1 pod_range=$2 plugins routed=false
  [[ ${PODHERD_IN_CLUSTER:-} != true ]] || routed=true
  plugins=$(dirname "$(command -v containerd)")/../cni
  mkdir "$dir/cni"
  cat >"$dir/cni/pods.conflist" <<JSON
{"cniVersion": "1.0.0", "name": "pods", "plugins": [
  {"type": "bridge", "bridge": "cni0", "isGateway": true, "isDefaultGateway": $routed,
   "ipam": {"type": "host-local", "subnet": "$pod_range"}}]}
JSON
  cat >"$dir/containerd.toml" <<TOML
version = 2
root = "$dir/containerd"
[grpc]
address = "$dir/containerd.sock"
[plugins."io.containerd.internal.v1.opt"]
path = "$dir/opt"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "$PODHERD_TEST_IMAGE"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "$plugins"
conf_dir = "$dir/cni"
TOML
  spawn "$dir" containerd --config containerd.toml
  await "$dir" test -S "$dir/containerd.sock"
}

start_node() {
  local dir=$1 ip=$2
  cat >"$dir/kubelet.yaml" <<YAML
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
authentication: {anonymous: {enabled: true}, webhook: {enabled: false}}
authorization: {mode: AlwaysAllow}
containerRuntimeEndpoint: unix://$dir/containerd.sock
volumePluginDir: $dir/volume-plugins
tlsCertFile: $dir/apiserver.crt
tlsPrivateKeyFile: $dir/apiserver.key
maxPods: 250
cgroupDriver: cgroupfs
# Otherwise the kubelet puts a memory limit around all pods.
cgroupsPerQOS: false
enforceNodeAllocatable: []
failSwapOn: false
makeIPTablesUtilChains: false
oomScoreAdj: 0
resolvConf: ""
imageGCHighThresholdPercent: 100
evictionHard: {memory.available: 100Mi}
YAML
  is_running "$dir" kube-scheduler || start_scheduler "$dir"
  spawn "$dir" kubelet --config kubelet.yaml --kubeconfig kubeconfig --node-ip "$ip" \
    --hostname-override "$PODHERD_TEST_NODE" --root-dir "$dir/kubelet" --cert-dir "$dir/kubelet-certs"
  await "$dir" node_is_ready "$dir"
}

node_is_ready() { [[ $(api_get "$1" "/api/v1/nodes/$PODHERD_TEST_NODE") == *'"KubeletReady"'* ]]; }
