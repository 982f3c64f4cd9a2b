# shellcheck shell=bash
# etcd, kube-apiserver and kube-controller-manager on loopback, with all their state in DIR.

# These three would act on the Nodes and pod statuses that tests write themselves.
default_controllers='*,-node-lifecycle-controller,-taint-eviction-controller,-pod-garbage-collector-controller'

# Elliptic keys take milliseconds. rustls refuses a CA as a server's own certificate, hence two.
write_credentials() (
  cd "$1" || exit
  umask 077
  local name token
  for name in ca apiserver service-account; do
    openssl ecparam -name prime256v1 -genkey -noout -out "$name.key"
  done
  openssl req -x509 -key ca.key -subj /CN=podherd-test-ca -days 30 -out ca.crt
  openssl req -x509 -key apiserver.key -subj /CN=kube-apiserver -days 30 -out apiserver.crt \
    -CA ca.crt -CAkey ca.key -addext basicConstraints=critical,CA:FALSE \
    -addext subjectAltName=IP:127.0.0.1,DNS:localhost"${2:+,IP:$2}"
  token=$(openssl rand -hex 16)
  echo "$token,admin,admin,system:masters" >tokens.csv
  echo "$token" >token
  echo "Authorization: Bearer $token" >auth-header
)

write_kubeconfig() {
  local dir=$1
  install -m 600 /dev/stdin "$dir/kubeconfig" <<YAML
apiVersion: v1
kind: Config
current-context: podherd-test
contexts:
- name: podherd-test
  context:
    cluster: podherd-test
    user: admin
clusters:
- name: podherd-test
  cluster:
    server: $(<"$dir/apiserver.url")
    certificate-authority-data: $(base64 -w0 "$dir/ca.crt")
users:
- name: admin
  user:
    token: $(<"$dir/token")
YAML
}

# Kept in a file, so that a restart gets the same flags whatever its environment.
write_apiserver_flags() {
  local dir=$1 port=$2 extra
  read -ra extra <<<"${PODHERD_APISERVER_FLAGS:-}"
  local flags=(
    "--etcd-servers=$(<"$dir/etcd.url")"
    --bind-address=127.0.0.1 "--secure-port=$port"
    --advertise-address=127.0.0.1 --endpoint-reconciler-type=none
    --tls-cert-file=apiserver.crt --tls-private-key-file=apiserver.key
    --token-auth-file=tokens.csv --authorization-mode=RBAC
    --service-cluster-ip-range=10.96.0.0/16
    --service-account-issuer=https://kubernetes.default.svc
    --service-account-key-file=service-account.key
    --service-account-signing-key-file=service-account.key
    # Only the node lifecycle controller would lift the taint that the second one adds.
    "--disable-admission-plugins=$([[ ${PODHERD_SERVICE_ACCOUNTS:-} == true ]] || echo ServiceAccount,)TaintNodesByCondition"
    --kubelet-preferred-address-types=InternalIP
    # Streaming lists need watch progress, which this etcd doesn't send.
    --feature-gates=WatchList=false
  )
  printf '%s\n' "${flags[@]}" "${extra[@]}" >"$dir/apiserver.flags"
}

api_get() {
  local dir=$1 path=$2
  curl -q -fsS --noproxy '*' --max-time 5 --cacert "$dir/ca.crt" -H "@$dir/auth-header" "$(<"$dir/apiserver.url")$path"
}

etcd_control() {
  local dir=$1
  shift
  no_proxy='*' etcdctl --endpoints "$(<"$dir/etcd.url")" "$@"
}

start_etcd() {
  local dir=$1 client peer
  client=$(<"$dir/etcd.url") peer=$(<"$dir/etcd-peer.url")
  : >"$dir/etcd.log"
  spawn "$dir" etcd --data-dir etcd --unsafe-no-fsync --heartbeat-interval 10 --election-timeout 100 \
    --listen-client-urls "$client" --advertise-client-urls "$client" \
    --listen-peer-urls "$peer" --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer"
  await "$dir" grep -q 'ready to serve client requests' "$dir/etcd.log"
}

start_apiserver() {
  local dir=$1 flags
  ! is_running "$dir" kube-apiserver || die "the API server of $dir is already running"
  mapfile -t flags <"$dir/apiserver.flags"
  # Collecting garbage less often shortens the start.
  GOGC=400 spawn "$dir" kube-apiserver "${flags[@]}"
  await "$dir" api_get "$dir" /readyz
  await "$dir" api_get "$dir" /api/v1/namespaces/default
}

start_controller_manager() {
  local dir=$1
  ! is_running "$dir" kube-controller-manager || die "the controller manager of $dir is already running"
  : >"$dir/kube-controller-manager.log"
  spawn "$dir" kube-controller-manager --kubeconfig kubeconfig --leader-elect=false --secure-port 0 \
    --controllers "$(<"$dir/controllers")" --kube-api-qps 500 --kube-api-burst 1000 \
    --root-ca-file ca.crt --service-account-private-key-file service-account.key \
    --flex-volume-plugin-dir "$dir/volume-plugins" -v 1
  await "$dir" grep -q 'Started controller' "$dir/kube-controller-manager.log"
}

start_scheduler() {
  spawn "$1" kube-scheduler --kubeconfig kubeconfig --leader-elect=false --secure-port 0
}

# start_control_plane DIR [SERVICE_IP]: with the latter, the API server has a certificate for it, and port 443.
start_control_plane() {
  local dir=$1 service_ip=${2:-} port=443
  write_credentials "$dir" "$service_ip"
  echo "http://127.0.0.1:$(free_port)" >"$dir/etcd.url"
  echo "http://127.0.0.1:$(free_port)" >"$dir/etcd-peer.url"
  start_etcd "$dir"
  [[ -n $service_ip ]] || port=$(free_port)
  echo "https://127.0.0.1:$port" >"$dir/apiserver.url"
  write_kubeconfig "$dir"
  write_apiserver_flags "$dir" "$port"
  start_apiserver "$dir"
  echo "${PODHERD_CONTROLLERS:-$default_controllers}" >"$dir/controllers"
  start_controller_manager "$dir"
  [[ ${PODHERD_SCHEDULER:-} != true ]] || start_scheduler "$dir"
}

stop_control_plane() {
  local name
  for name in kube-scheduler kube-controller-manager kube-apiserver etcd; do halt "$1" "$name"; done
}

# The write tells the current revision, and makes it one that was never compacted.
compact_etcd() {
  local revision
  revision=$(etcd_control "$1" put /podherd/compact now -w fields | sed -n 's/^"Revision" : //p')
  etcd_control "$1" compact --physical "$revision"
}

# etcd commits to its file in batches, and a snapshot has only what is committed. Defragmenting commits.
snapshot_etcd() {
  local dir=$1
  { etcd_control "$dir" defrag && etcd_control "$dir" snapshot save "$dir/snapshot.db"; } >>"$dir/etcdctl.log" 2>&1 ||
    die "cannot take a snapshot: $(tail -n 3 "$dir/etcdctl.log")"
}

# Leaves the API server as it is, so that a test can choose whether it restarts.
restore_etcd() {
  local dir=$1 peer
  [[ -e $dir/snapshot.db ]] || die "$dir has no snapshot"
  peer=$(<"$dir/etcd-peer.url")
  halt "$dir" etcd
  rm -rf "$dir/etcd"
  etcd_control "$dir" snapshot restore "$dir/snapshot.db" --data-dir "$dir/etcd" \
    --initial-advertise-peer-urls "$peer" --initial-cluster "default=$peer" >>"$dir/etcdctl.log" 2>&1 ||
    die "cannot restore the snapshot: $(tail -n 3 "$dir/etcdctl.log")"
  start_etcd "$dir"
}
