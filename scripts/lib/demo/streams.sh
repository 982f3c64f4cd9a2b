# shellcheck shell=bash
# Streaming calls through plain grpcurl, read one message at a time.

transport=(-plaintext)

# One message a line, and then {"closed": {"status", "error"}}.
messages() {
  local status=0 error
  {
    { error=$("$@" 2>&1 >&3) || status=$?; } 3>&1
    jq -n --argjson status "$status" --arg error "$error" '{closed: {$status, $error}}'
  } | jq -c --unbuffered .
}

# call ADDRESS RPC JSON: starts the call that `expect` reads.
call() {
  local address=$1 method=podherd.v1.PodLifecycleService/$2 request=$3
  echo "   \$ grpcurl ${transport[*]} -d '$request' $address $method"
  exec {stream}< <(messages grpcurl "${transport[@]}" -d "$request" "$address" "$method" 2>/dev/null)
}

# expect WHAT JQ_CONDITION: prints messages until one meets the condition.
expect() {
  local what=$1 condition=$2 deadline=$((SECONDS + 120)) message line
  while ((SECONDS < deadline)) && read -r -t $((deadline - SECONDS)) -u "$stream" message; do
    line=$(jq -r -f "${BASH_SOURCE[0]%/*}/lines.jq" <<<"$message")
    # A task is also sent for changes that its line doesn't show.
    [[ -z $line || $stream$line == "${last_line:-}" ]] || { echo "     $line" && last_line=$stream$line; }
    if jq -e "$condition" <<<"$message" >/dev/null; then return; fi
  done
  die "FAILED: expected $what"
}

expect_ok() { expect "the call to end with OK" '.closed.status == 0'; }
