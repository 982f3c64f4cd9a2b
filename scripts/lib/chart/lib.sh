# shellcheck shell=bash disable=SC2034
# What the executables in checks/ share. To add a check, add one that sources this file.
#
# A check runs beside a real kubelet, as the cluster's administrator. For all but getting-started, the release `podherd`
# is ready in the namespace `podherd`, with default values, and a check leaves it so. One that needs other values calls
# new_namespace and install_chart, and its release is removed when it exits. Pods are reachable by address or
# port-forward, but Services are not, and there is no DNS.

# shellcheck source=scripts/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
# shellcheck source=scripts/lib/process.sh
source "$scripts/lib/process.sh"

export KUBECONFIG=${PODHERD_TEST_KUBECONFIG:?this needs the cluster of scripts/lib/chart/cluster.sh}
here=$scripts/lib/chart
chart=$scripts/../deploy/chart
# The one that the docs use. Its images are imported, never pulled.
repository=registry.example/podherd
app_version() { sed -n 's/^appVersion: //p' "$1/Chart.yaml"; }
tag=$(app_version "$chart")
# A token of a service account that may do everything.
operator_token=$PODHERD_TEST_CLUSTER_DIR/operator.token
namespace=podherd
work=$(mktemp -d "$PODHERD_TEST_CLUSTER_DIR/${0##*/}.XXXXXX")
background=()

say() { echo "   $*"; }
fail() { die "FAILED: $*"; }
kube() { kubectl --namespace "$namespace" "$@"; }
podherd() { "$PODHERD_BIN" "$@"; }
bracketed() { if [[ $1 == *:* ]]; then echo "[$1]"; else echo "$1"; fi; }

# same WHAT EXPECTED ACTUAL
same() { [[ $2 == "$3" ]] || fail "$1: expected '$2', got '$3'"; }

# within SECONDS WHAT COMMAND...
within() {
  local deadline=$((SECONDS + $1)) what=$2
  shift 2
  until ("$@") >"$work/within.log" 2>&1; do
    ((SECONDS < deadline)) || fail "gave up waiting for $what: $(tail -n 20 "$work/within.log")"
    sleep 0.5
  done
}

# refused TEXT COMMAND...: COMMAND fails, and says TEXT.
refused() {
  local text=$1 output
  shift
  ! output=$("$@" 2>&1) || fail "'$*' was not refused: $output"
  [[ $output == *"$text"* ]] || fail "'$*' does not say '$text': $output"
}

# in_background LOG COMMAND...: it is ended when the check exits.
in_background() {
  local log=$work/$1
  shift
  "$@" </dev/null >>"$log" 2>>"$log.err" &
  background+=($!)
}

end_background() {
  local pid
  for pid in "${background[@]}"; do end_tree "$pid"; done
  background=()
}

leave() {
  local status=$?
  set +e
  end_background
  if ((status != 0)); then
    kube get pods -o wide
    kube get events --field-selector type=Warning | grep -v MissingClusterDNS | tail -n 10
    kube logs -l app.kubernetes.io/name=podherd --prefix --tail -1 | grep -v '"target":"audit"' | tail -n 20
    find "$work" -name '*.err' -size +0 -exec tail -v -n 5 {} +
  fi >&2
  [[ $namespace == podherd ]] || helm uninstall podherd -n "$namespace" --ignore-not-found >/dev/null
  exit "$status"
}
trap leave EXIT

# There is no provisioner, and a hostPath ignores fsGroup.
create_volumes() {
  local path
  for path in "$PODHERD_TEST_CLUSTER_DIR"/volume-{1..8}; do
    mkdir -m 770 "$path"
    chown 65532:65532 "$path"
    echo "{\"apiVersion\": \"v1\", \"kind\": \"PersistentVolume\", \"metadata\": {\"name\": \"${path##*/}\"}, \"spec\":
      {\"capacity\": {\"storage\": \"2Gi\"}, \"accessModes\": [\"ReadWriteOnce\"], \"hostPath\": {\"path\": \"$path\"}}}"
  done | kubectl create -f - >/dev/null
}

create_operator() {
  kubectl create serviceaccount operator -n default >/dev/null
  kubectl create clusterrolebinding operator --clusterrole cluster-admin --serviceaccount default:operator >/dev/null
  kubectl create token operator -n default >"$operator_token"
}

# Later calls are about this namespace, which enforces the restricted Pod Security Standard.
new_namespace() {
  namespace=$1
  kubectl create namespace "$namespace" >/dev/null
  kubectl label namespace "$namespace" pod-security.kubernetes.io/enforce=restricted >/dev/null
}

# import_podherd TAG PROGRAM
import_podherd() { "$scripts/cluster" import-dockerfile "$chart/../Dockerfile" "$repository:$1" "$2"; }

# install_chart CHART HELM_FLAG...
install_chart() {
  helm install podherd -n "$namespace" --set "image.repository=$repository,ipv6=${PODHERD_IPV6:-false}" "$@" >"$work/notes"
}

upgrade_chart() { helm upgrade podherd "$chart" -n "$namespace" --reset-then-reuse-values "$@" >"$work/notes"; }

await_rollout() { kube rollout status statefulset/podherd --timeout 120s >/dev/null; }

# Makes `podherd` call that pod as the operator.
connect() {
  local ip
  ip=$(kube get pod "${1:-podherd-0}" -o 'jsonpath={.status.podIP}')
  kube get secret podherd -o 'jsonpath={.data.ca\.crt}' | base64 -d >"$work/ca.crt"
  PODHERD_SERVER=$(bracketed "$ip"):50051
  export PODHERD_SERVER PODHERD_TLS_SERVER_NAME=podherd.$namespace
  export PODHERD_CA_FILE=$work/ca.crt PODHERD_TOKEN_FILE=$operator_token
}

# add_context NAME NAMESPACE SET_CREDENTIALS_FLAG...: a user of that name, in $work/kubeconfig.
add_context() {
  local config=(kubectl --kubeconfig "$work/kubeconfig" config)
  [[ -e $work/kubeconfig ]] || kubectl config view --raw -o json | jq 'del(.users, .contexts)' >"$work/kubeconfig"
  "${config[@]}" set-credentials "$1" "${@:3}" >/dev/null
  "${config[@]}" set-context "$1" --cluster podherd-test --user "$1" --namespace "$2" >/dev/null
}

# add_certificate_context NAME NAMESPACE SUBJECT: the cluster's CA signs it, as with kind and kubeadm.
add_certificate_context() {
  local key=$work/$1.key certificate=$work/$1.crt ca=$PODHERD_TEST_CLUSTER_DIR/ca
  openssl ecparam -name prime256v1 -genkey -noout -out "$key"
  openssl req -new -key "$key" -subj "$3" -addext extendedKeyUsage=clientAuth |
    openssl req -x509 -in /dev/stdin -copy_extensions copy -CA "$ca.crt" -CAkey "$ca.key" -days 1 \
      -addext basicConstraints=critical,CA:FALSE -out "$certificate"
  add_context "$1" "$2" --client-certificate "$certificate" --client-key "$key" --embed-certs
}

# podherd for a user of $work/kubeconfig, who has set up nothing else.
user() { env -i "KUBECONFIG=$work/kubeconfig" "$PODHERD_BIN" "$@"; }

# A warning in a replica's log means a missing permission or a bad configuration.
no_warnings() {
  local log
  log=$(kube logs -l app.kubernetes.io/name=podherd --tail -1)
  [[ $log == *'"listening"'* ]] || fail "podherd's log is not there: $log"
  ! grep -E '"level":"(WARN|ERROR)"' <<<"$log" || fail "podherd lacks something"
}

# can yes|no ARGUMENT...: asks about the release's service account.
can() {
  local wanted=$1
  shift
  same "may podherd $*" "$wanted" "$(kubectl auth can-i --as "system:serviceaccount:$namespace:podherd" "$@" 2>/dev/null)"
}

# simulated_node NAME POOL: it has no kubelet, and takes only pods that name it.
simulated_node() {
  local node=$1 pool=$2
  kubectl create -f - >/dev/null <<YAML
apiVersion: v1
kind: Node
metadata: {name: $node, labels: {pool: $pool}}
spec: {taints: [{key: simulated, effect: NoSchedule}]}
status: {conditions: [{type: Ready, status: "True"}]}
YAML
}

# A namespace for tasks, with the service account without which it takes no pod.
task_namespace() {
  kubectl create namespace "$1" >/dev/null
  kubectl -n "$1" wait --for create serviceaccount/default --timeout 60s >/dev/null
}

# start_task NAMESPACE NAME SCRIPT [KUBECTL_RUN_FLAG...]
start_task() {
  kubectl -n "$1" run "$2" --image "$PODHERD_TEST_IMAGE" --restart Never "${@:4}" --command -- sh -c "$3" >/dev/null
}

# run_task NAMESPACE NAME EXIT_CODE [KUBECTL_RUN_FLAG...]: and deletes its pod once it has ended, so that only podherd knows of it.
run_task() {
  local phase=Failed
  (($3 != 0)) || phase=Succeeded
  start_task "$1" "$2" "exit $3" "${@:4}"
  kubectl -n "$1" wait "pod/$2" --for "jsonpath={.status.phase}=$phase" --timeout 60s >/dev/null
  kubectl -n "$1" delete pod "$2" >/dev/null
}
