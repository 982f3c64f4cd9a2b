# shellcheck shell=bash
# Writes what a scheduler and a kubelet would. `kube` is kubectl in the demo's namespace.

simulated_node=simulated-node

simulate_node() {
  kube create -f - >/dev/null <<YAML
apiVersion: v1
kind: Node
metadata: {name: $simulated_node}
status:
  conditions: [{type: Ready, status: "True"}]
YAML
}

patch_status() {
  local pod=$1 patch
  patch=$(kube get pod "$pod" -o json | jq -c "(now | todate) as \$now | {status: ($2)}")
  kube patch pod "$pod" --subresource status -p "$patch" >/dev/null
}

simulate_start() {
  kube create -f - >/dev/null <<YAML
apiVersion: v1
kind: Binding
metadata: {name: $1}
target: {kind: Node, name: $simulated_node}
YAML
  # shellcheck disable=SC2016 # jq's variable
  patch_status "$1" '{
    phase: "Running", startTime: $now,
    conditions: [{type: "Ready", status: "True", lastTransitionTime: $now}],
    containerStatuses: [.spec.containers[] |
      {name, image, imageID: "", ready: true, started: true, restartCount: 0, state: {running: {startedAt: $now}}}]}'
}

# simulate_exit POD CONTAINER PHASE: the container exits 0, which leaves the pod in PHASE.
simulate_exit() {
  patch_status "$1" "{
    phase: \"$3\",
    conditions: [{type: \"Ready\", status: \"False\", lastTransitionTime: \$now}],
    containerStatuses: (.status.containerStatuses | (.[] | select(.name == \"$2\")) |= . + {
      ready: false, started: false,
      state: {terminated: {exitCode: 0, reason: \"Completed\", startedAt: .state.running.startedAt, finishedAt: \$now}}})}"
}

# A kubelet completes a deletion, and never begins one.
simulate_removal() {
  [[ -n $(kube get pod "$1" -o 'jsonpath={.metadata.deletionTimestamp}') ]] || die "FAILED: $1 was not evicted"
  kube delete pod "$1" --grace-period 0 --force &>/dev/null
}
