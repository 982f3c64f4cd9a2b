# shellcheck shell=bash
# Container images made from local programs, with no registry and no Docker.

add_busybox() {
  local root=$1 applet
  cp "$(command -v busybox)" "$root/bin/"
  for applet in $(busybox --list); do
    [[ $applet == busybox ]] || echo "$root/bin/$applet"
  done | xargs -d '\n' -n 1 busybox ln -s busybox
}

shared_objects() {
  local listing
  # ldd fails on static programs and scripts, which need nothing more.
  listing=$(ldd "$(realpath "$1")" 2>/dev/null) || return 0
  # Said of a program that needs the loader but no library, as some built with Go do.
  [[ $listing != *'statically linked'* ]] || listing=$(ldd "$BASH" | grep -v '=>')
  echo "$listing"
}

add_program() {
  local root=$1 file=$2 name arrow path
  [[ -f $file && -x $file ]] || die "not a program: $file"
  # Don't write through an applet's link of the same name.
  cp --remove-destination "$file" "$root/bin/"
  while read -r name arrow path _; do
    if [[ $name == /* ]]; then
      install -D "$name" "$root$name"
    elif [[ $arrow == '=>' ]]; then
      [[ $path == /* ]] || die "$file needs $name, which is missing"
      install -D "$path" "$root/lib/$name"
    fi
  done < <(shared_objects "$file")
}

# write_archive WORK TAG JSON_MEMBERS: packs WORK/root into WORK/image.tar, as docker save would.
write_archive() {
  local work=$1 tag=$2 settings=$3 arch
  arch=$(uname -m | sed 's/x86_64/amd64/; s/aarch64/arm64/')
  tar -C "$work/root" --sort=name --mtime=@0 --owner=0 --group=0 --mode=go+rX -cf "$work/layer.tar" .
  # The label gives each tag an image ID of its own; else a pod's status may show another tag.
  cat >"$work/config.json" <<JSON
{"architecture": "$arch", "os": "linux",
 "config": {"Env": ["PATH=/bin", "LD_LIBRARY_PATH=/lib"], $settings, "Labels": {"tag": "$tag"}},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum "$work/layer.tar" | cut -d' ' -f1)"]}}
JSON
  echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$tag\"], \"Layers\": [\"layer.tar\"]}]" >"$work/manifest.json"
  tar -C "$work" -cf "$work/image.tar" manifest.json config.json layer.tar
}

# import_image DIR [--bare] NAME:TAG FILE...
import_image() (
  local cluster=$1 bare=false tag='' files=() arg file command
  shift
  for arg; do
    if [[ $arg == --bare ]]; then bare=true; elif [[ -z $tag ]]; then tag=$arg; else files+=("$arg"); fi
  done
  [[ $tag =~ ^[a-z0-9][a-z0-9._:/-]*:[A-Za-z0-9_][A-Za-z0-9._-]*$ ]] || die "expected NAME:TAG, got '$tag'"
  work=$(mktemp -d "$cluster/image.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$work"/root/{bin,tmp}
  chmod 1777 "$work/root/tmp"
  if $bare; then
    ((${#files[@]})) || die "--bare needs at least one program"
    command="[\"/bin/${files[0]##*/}\"]"
  else
    add_busybox "$work/root"
    # Idles until SIGTERM, so that it doubles as the pause image.
    command='["sh", "-c", "trap \"exit 0\" TERM; sleep 1000000 & wait"]'
  fi
  for file in "${files[@]}"; do add_program "$work/root" "$file"; done
  write_archive "$work" "$tag" "\"Cmd\": $command"
  import_archive "$cluster" "$work/image.tar"
)

# import_dockerfile DIR DOCKERFILE NAME:TAG FILE: the host's libraries stand in for the base image.
import_dockerfile() (
  (($# == 4)) || usage 2
  local cluster=$1 dockerfile=$2 tag=$3 file=$4 word rest path='' settings=''
  while read -r word rest; do
    case $word in
      FROM) path='' settings='' ;;
      COPY) path=${rest##* } ;;
      USER) settings+="\"User\": \"$rest\", " ;;
      ENTRYPOINT) settings+="\"Entrypoint\": $rest, " ;;
      CMD) settings+="\"Cmd\": $rest, " ;;
    esac
  done <"$dockerfile"
  [[ $path == /* && -n $settings ]] || die "the last stage of $dockerfile copies no program, or runs none"
  work=$(mktemp -d "$cluster/image.XXXXXX")
  trap 'rm -rf "$work"' EXIT
  mkdir -p "$work/root/bin" "$work/root${path%/*}"
  add_program "$work/root" "$file"
  mv "$work/root/bin/${file##*/}" "$work/root$path"
  write_archive "$work" "$tag" "${settings%, }"
  import_archive "$cluster" "$work/image.tar"
)

import_archive() {
  local cluster=$1 archive=$2
  if [[ -e $cluster/kind ]]; then
    kind load image-archive "$archive" --name "$(<"$cluster/kind")" >&2
  else
    ctr --address "$cluster/containerd.sock" -n k8s.io images import "$archive" >/dev/null
  fi
}
