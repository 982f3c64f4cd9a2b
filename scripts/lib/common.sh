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

# Exports PODHERD_BIN, after building podherd unless that names one. Needs jq.
find_podherd() {
  if [[ -z ${PODHERD_BIN:-} ]]; then
    echo "Building podherd."
    PODHERD_BIN=$(cd "$scripts/.." && cargo build --locked --bin podherd --message-format json-render-diagnostics |
      jq -r '.executable // empty')
  fi
  [[ -f $PODHERD_BIN && -x $PODHERD_BIN ]] || die "not a program: $PODHERD_BIN"
  PODHERD_BIN=$(realpath "$PODHERD_BIN")
  export PODHERD_BIN
}

# The two versions that scripts/copy-versions copies to every other place.
podherd_version() { sed -n 's/^version = "\(.*\)"$/\1/p' "$scripts/../Cargo.toml"; }
rust_version() { sed -n 's/^channel = "\(.*\)"$/\1/p' "$scripts/../rust-toolchain.toml"; }

# The latest release, which callers and installations have to be able to upgrade from.
released=8493e2d81c7983d7eecfe2c57aa1450e673c2f52

# extract_released PATH DIR: puts the release's PATH below DIR.
extract_released() {
  git -C "$scripts/.." cat-file -e "$released^{commit}" ||
    die "*** THE RELEASED COMMIT $released IS MISSING, so its $1 can't be compared. Try 'git fetch --unshallow'. ***"
  git -C "$scripts/.." archive "$released" "$1" | tar -x -C "$2"
}

cannot_run_status=77

# Ends a tier that this machine can't run.
cannot_run() {
  warn "*** THIS TIER CANNOT RUN HERE: $* ***"
  exit "$cannot_run_status"
}
