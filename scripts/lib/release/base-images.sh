# shellcheck shell=bash
# Stand-ins for the Dockerfile's two base images, made from Debian's packages, for a machine that reaches no registry.
# Each function takes a directory to work in, and the name to give the image. Both need root and mmdebstrap.

# commit_image NAME TAR BUILDAH_CONFIG_FLAG...
commit_image() {
  local name=$1 files=$2 container
  shift 2
  container=$(buildah from scratch)
  buildah add --quiet "$container" "$files" / >/dev/null
  buildah config "$@" "$container"
  buildah commit --quiet --rm "$container" "$name" >/dev/null
}

# For rust:VERSION-bookworm: a C compiler and this machine's Rust. It trusts what this machine trusts, to fetch crates.
make_rust_image() {
  local root=$1/rust name=$2
  mmdebstrap --quiet --variant essential --include gcc,libc6-dev bookworm "$root"
  cp -R "$(rustc --print sysroot)"/{bin,lib} "$root/usr/local/"
  install -D -m 644 /etc/ssl/certs/ca-certificates.crt "$root/etc/ssl/certs/ca-certificates.crt"
  tar -C "$root" -cf "$root.tar" .
  commit_image "$name" "$root.tar" --env CARGO_HOME=/usr/local/cargo --env PATH=/usr/local/bin:/usr/bin
}

# For distroless's cc-debian13: the files of a few packages and the record of them, with no shell.
make_base_image() {
  local root=$1/base name=$2 package
  local packages=(base-files ca-certificates libc6 libgcc-s1 netbase tzdata)
  mmdebstrap --quiet --variant essential --include "${packages[*]}" trixie "$root"
  mkdir "$root/var/lib/dpkg/status.d"
  for package in "${packages[@]}"; do
    chroot "$root" dpkg --status "$package" >"$root/var/lib/dpkg/status.d/$package"
  done
  {
    chroot "$root" dpkg --listfiles "${packages[@]}" | grep ^/
    printf '%s\n' /etc/ssl/certs/ca-certificates.crt /var/lib/dpkg/status.d "${packages[@]/#//var/lib/dpkg/status.d/}"
  } | sed 's/^/./' | sort -u | tar -C "$root" --no-recursion --files-from - -cf "$root.tar"
  commit_image "$name" "$root.tar" --env SSL_CERT_FILE=/etc/ssl/certs/ca-certificates.crt --env PATH=/usr/local/bin:/usr/bin
}
