# shellcheck shell=bash disable=SC2154
# The throwaway cluster in which the chart's own pods can run.

need_chart_cluster() {
  local obstacle no_pods="the chart's pods can't be started"
  obstacle=$("$scripts/cluster" can-run-node) || cannot_run "$no_pods: $obstacle"
  [[ ! -e /sys/fs/cgroup/cgroup.controllers ]] || cannot_run "$no_pods: they need this host's files and network, which kind lacks"
}

# run_in_chart_cluster COMMAND...: it has no outside network, and can source lib.sh.
run_in_chart_cluster() {
  PODHERD_CONTROLLERS='*,-node-lifecycle-controller,-pod-garbage-collector-controller' \
    PODHERD_IN_CLUSTER=true PODHERD_APISERVER_FLAGS=--client-ca-file=ca.crt "$scripts/cluster" run "$@"
}
