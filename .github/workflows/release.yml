# Publishes what scripts/package builds when a tag such as v0.3.0 is pushed: the image and the chart in the repository's
# container registry, and every file as a release. actionlint checks this file, but it has never run.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write

defaults:
  run:
    shell: bash

jobs:
  publish:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-java@v5
        with:
          distribution: temurin
          java-version: 17
      - uses: mamba-org/setup-micromamba@v2

      - name: Check the tag against Cargo.toml
        run: |
          source scripts/lib/common.sh
          version=$(podherd_version)
          [[ $GITHUB_REF_NAME == "v$version" ]] || die "the tag is $GITHUB_REF_NAME, but the version is $version"
          echo "VERSION=$version" >>"$GITHUB_ENV"
          echo "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >>"$GITHUB_ENV"

      - name: Build the release
        run: |
          rustup toolchain install
          scripts/package --repository "$REGISTRY/podherd" dist

      - name: Publish it
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          PATH=$(scripts/tools helm):$PATH
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy "oci-archive:dist/podherd-$VERSION-linux-x86_64.oci.tar" "docker://$REGISTRY/podherd:$VERSION"
          helm push "dist/podherd-$VERSION.tgz" "oci://$REGISTRY/charts"
          awk -v version="$VERSION" '/^## / { wanted = ($2 == version); next } wanted' CHANGELOG.md >notes.md
          gh release create "$GITHUB_REF_NAME" --verify-tag --title "podherd $VERSION" --notes-file notes.md dist/*
