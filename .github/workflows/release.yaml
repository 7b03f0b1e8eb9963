name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: write
  packages: write
  # For signing with no key: the signature names this workflow.
  id-token: write

env:
  # Digests repeat only with the same compiler.
  RUSTUP_TOOLCHAIN: 1.95.0

jobs:
  release:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: sigstore/cosign-installer@v4.1.2
      - name: Install the compilers
        run: |
          rustup toolchain install "$RUSTUP_TOOLCHAIN" --profile minimal --target aarch64-unknown-linux-gnu
          sudo apt-get update
          sudo apt-get install --yes gcc-aarch64-linux-gnu libc6-dev-arm64-cross
      - name: Check that the tag is the version
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid ccm-core | sed 's/.*[#@]//')"
      - name: Build and push
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          cargo xtask release --registry "ghcr.io/${GITHUB_REPOSITORY,,}"
      - name: Sign
        working-directory: target/dist
        run: |
          xargs --arg-file digests.txt cosign sign --yes --recursive
          cosign sign-blob --yes --bundle SHA256SUMS.bundle SHA256SUMS
      - name: Publish
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes target/dist/*
