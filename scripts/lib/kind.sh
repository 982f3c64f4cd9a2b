# shellcheck shell=bash
# A node for cgroup v2 hosts, through kind. Untried: it was written without a Docker engine.

can_use_kind() { has_cgroup_v2 && has kind && has docker && docker info >/dev/null 2>&1; }

start_kind() {
  local dir=$1 name=$2
  echo "$name" >"$dir/kind"
  kind create cluster --name "$name" --kubeconfig "$dir/kubeconfig" --wait 3m --config - >&2 <<YAML
apiVersion: kind.x-k8s.io/v1alpha4
kind: Cluster
kubeadmConfigPatches:
- |
  kind: KubeletConfiguration
  maxPods: 250
YAML
}

stop_kind() {
  local dir=$1
  [[ ! -e $dir/kind ]] || kind delete cluster --name "$(<"$dir/kind")" --kubeconfig "$dir/kubeconfig" >&2
}
