# shellcheck shell=bash
# Paths and messages that every script shares.

scripts=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

warn() { echo "${0##*/}: $*" >&2; }

die() {
  warn "$@"
  exit 1
}

# Prints the calling script's header comment, and exits with the given status.
usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0" >&$(($1 ? 2 : 1))
  exit "$1"
}

has() { command -v "$1" >/dev/null; }

# Installs the named groups of scripts/tools and puts them on PATH.
use_tools() {
  local prefix
  prefix=$("$scripts/tools" "$@") || exit
  export PATH=$prefix:$PATH
}

cannot_run_status=77

# Ends a tier that this machine can't run.
cannot_run() {
  warn "*** THIS TIER CANNOT RUN HERE: $* ***"
  exit "$cannot_run_status"
}
