# shellcheck shell=bash disable=SC2154
# What the check `upgrade` shares with scripts/try-upgrade. Source it after lib.sh.

export LC_ALL=C
released_chart=$work/deploy/chart
# PostgreSQL refuses to run as root.
as_nobody=(unshare --map-user=65534 --map-group=65534)

# prepare_released_chart PROGRAM: which its pods then run.
prepare_released_chart() {
  local released_tag
  extract_released deploy/chart "$work"
  released_tag=$(app_version "$released_chart")
  [[ $released_tag != "$tag" ]] || fail "appVersion is the release's, so an upgrade would give the old image the new configuration"
  import_podherd "$released_tag" "$1"
}

# Pods reach it at the node's address.
start_postgres() {
  postgres_ip=$(kubectl get node "$PODHERD_TEST_NODE" -o 'jsonpath={.status.addresses[?(@.type=="InternalIP")].address}')
  "${as_nobody[@]}" initdb --username podherd --pwfile <(echo secret) --auth scram-sha-256 --no-sync --no-locale \
    --encoding UTF8 "$work/postgres-data" >/dev/null
  echo 'host all all all scram-sha-256' >"$work/postgres-data/pg_hba.conf"
  in_background postgres "${as_nobody[@]}" postgres -D "$work/postgres-data" -h "$postgres_ip" -k '' -c fsync=off
  within 30 PostgreSQL pg_isready -h "$postgres_ip"
}

# A database for this namespace, whose URL is the key `uri` of the Secret `database`.
create_database() {
  PGPASSWORD=secret createdb -h "$postgres_ip" -U podherd "$namespace"
  kube create secret generic database \
    --from-literal "uri=postgres://podherd:secret@$(bracketed "$postgres_ip")/$namespace" >/dev/null
}

# Ends three tasks and two Jobs in the namespace `stored`, and deletes them, so that only podherd knows of them.
end_some_work() {
  local code
  task_namespace stored
  for code in 0 3; do
    start_task stored "exits-$code" "exit $code"
    kubectl -n stored create job "job-$code" --image "$PODHERD_TEST_IMAGE" --dry-run=client -o json -- sh -c "exit $code" |
      jq '.spec.backoffLimit = 0' | kubectl create -f - >/dev/null
  done
  start_task stored deleted 'trap "exit 0" TERM; sleep 600 & wait'
  {
    kubectl -n stored wait pod/exits-0 --for 'jsonpath={.status.phase}=Succeeded' --timeout 60s
    kubectl -n stored wait pod/exits-3 --for 'jsonpath={.status.phase}=Failed' --timeout 60s
    kubectl -n stored wait pod/deleted --for condition=Ready --timeout 60s
    kubectl -n stored wait job/job-0 --for condition=Complete --timeout 60s
    kubectl -n stored wait job/job-3 --for condition=Failed --timeout 60s
    kubectl -n stored delete jobs,pods --all
  } >/dev/null
}

# verdicts POD NAMESPACE: of its tasks and Jobs, one on each line.
verdicts() {
  connect "$1"
  { podherd get -n "$2" -o json && podherd get -n "$2" job/ -o json; } |
    jq -cS '{name: (.podName // .name), uid, state, reason, message, fault, retryable, exitCode, history}' | sort
}

# Writes to NAMESPACE.POD what that replica says of end_some_work's tasks and Jobs, and fails unless that is the truth.
remember_verdicts() {
  local file=$work/$namespace.$1
  verdicts "$1" stored >"$file"
  same "$1's verdicts" 'deleted KILLED exits-0 SUCCEEDED exits-3 FAILED job-0 SUCCEEDED job-0 SUCCEEDED job-3 FAILED job-3 FAILED' \
    "$(jq -r '"\(.name | sub("-[a-z0-9]{5}$"; "")) \(.state | sub(".*_"; ""))"' "$file" | sort | xargs)"
}

# has_verdicts_of EARLIER_POD POD...: each serves what remember_verdicts has noted of the first.
has_verdicts_of() {
  local pod
  for pod in "${@:2}"; do
    same "$pod's verdicts" "$(<"$work/$namespace.$1")" "$(verdicts "$pod" stored)"
  done
}
