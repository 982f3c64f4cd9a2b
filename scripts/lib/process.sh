# shellcheck shell=bash
# Background processes, known by their pid files in a directory.

# spawn DIR PROGRAM ARG...: logs to DIR/PROGRAM.log, so that it holds no pipe of the caller's.
spawn() {
  local dir=$1 name=${2##*/} from=$PWD
  shift
  cd "$dir" || return
  "$@" </dev/null >>"$name.log" 2>&1 &
  echo $! >"$name.pid"
  disown
  cd "$from" || return
}

# Pids are reused, so one counts as ours only while its working directory is DIR.
is_running() {
  local dir=$1 name=$2
  [[ -s $dir/$name.pid && /proc/$(<"$dir/$name.pid")/cwd -ef $dir ]]
}

# A zombie counts, once its last thread has let go of the sockets.
has_exited() {
  local status
  status=$(cat "/proc/$1/status" 2>/dev/null) || return 0
  [[ $status == *$'State:\tZ'* && $status == *$'Threads:\t1\n'* ]]
}

# SIGKILL, since the data is throwaway and an API server lingers for a minute on open watches.
halt() {
  local dir=$1 name=$2 pid
  if is_running "$dir" "$name"; then
    pid=$(<"$dir/$name.pid")
    kill -KILL "$pid" 2>/dev/null || :
    retry 30 has_exited "$pid" || die "$name (pid $pid) does not exit"
  fi
  rm -f "$dir/$name.pid"
}

# retry SECONDS COMMAND...
retry() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@" >/dev/null 2>&1; do
    ((SECONDS < deadline)) || return 1
    sleep 0.1
  done
}

# await DIR COMMAND...: retries COMMAND, and gives up early if a process of DIR dies.
await() {
  local dir=$1 deadline=$((SECONDS + 180)) file name
  shift
  until "$@" >/dev/null 2>&1; do
    for file in "$dir"/*.pid; do
      name=${file##*/} name=${name%.pid}
      is_running "$dir" "$name" && continue
      tail -n 10 "$dir/$name.log" >&2
      die "$name has exited"
    done
    if ((SECONDS >= deadline)); then
      tail -n 10 "$dir"/*.log >&2
      die "gave up waiting for: $*"
    fi
    sleep 0.1
  done
}

# Below the ephemeral range, so that no outgoing connection takes the port of a stopped server.
free_port() {
  local port
  while :; do
    port=$((10300 + SRANDOM % 22000))
    grep -qs "^ *[0-9]*: [0-9A-F]*:$(printf %04X "$port") " /proc/net/tcp /proc/net/tcp6 || break
  done
  echo "$port"
}

process_tree() {
  local child
  echo "$1"
  for child in $(pgrep -P "$1"); do process_tree "$child"; done
}

# Gives a child and its descendants ten seconds to clean up.
end_tree() {
  local pids pid deadline=$((SECONDS + 10))
  mapfile -t pids < <(process_tree "$1")
  kill -TERM "${pids[@]}" 2>/dev/null || :
  for pid in "${pids[@]}"; do
    retry $((deadline - SECONDS)) has_exited "$pid" || kill -KILL "$pid" 2>/dev/null || :
  done
}

# Runs COMMAND and returns its status. Bash would hold a signal back until a foreground
# command ends; here INT, TERM and HUP end COMMAND and then the script, through its EXIT trap.
supervise() {
  (
    trap - INT QUIT
    "$@"
  ) <&0 &
  supervised=$!
  trap 'interrupted 129' HUP
  trap 'interrupted 130' INT
  trap 'interrupted 143' TERM
  local status=0
  wait "$supervised" || status=$?
  trap - HUP INT TERM
  return "$status"
}

interrupted() {
  trap '' HUP INT TERM
  end_tree "$supervised"
  exit "$1"
}
