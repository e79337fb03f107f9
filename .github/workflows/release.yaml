# Pushing the tag v1.2.3 publishes the image, the chart and the binaries of that version.
name: Release
on:
  push: {tags: ["v*"]}
permissions:
  contents: read
defaults:
  run: {shell: bash}

jobs:
  # Each architecture is built and tested on a machine of its own.
  build:
    strategy:
      matrix:
        include:
          - {arch: amd64, runner: ubuntu-24.04}
          - {arch: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - run: hack/package check-tag "$GITHUB_REF_NAME"
      - run: rustup toolchain install 1.95 && rustup default 1.95
      - name: Build the image, and take the binary from it
        run: |
          mkdir image
          docker build --tag "corepin:${{ matrix.arch }}" .
          docker save --output "image/${{ matrix.arch }}.tar" "corepin:${{ matrix.arch }}"
          docker cp "$(docker create "corepin:${{ matrix.arch }}"):/usr/bin/corepin" corepin
      - name: Test that binary
        run: COREPIN_TEST_BINARY=$PWD/corepin cargo test --locked --lib --test plugin
      - run: hack/package binary corepin dist
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: ${{ matrix.arch }}
          path: |
            dist
            image

  client:
    strategy:
      matrix:
        include:
          - {arch: amd64, target: x86_64-apple-darwin}
          - {arch: arm64, target: aarch64-apple-darwin}
    runs-on: macos-15
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - run: rustup toolchain install 1.95 --target "${{ matrix.target }}" && rustup default 1.95
      - run: cargo build --locked --release --target "${{ matrix.target }}"
      - run: mkdir client && cp "target/${{ matrix.target }}/release/corepin" "client/darwin-${{ matrix.arch }}"
      - uses: actions/upload-artifact@ea165f8d65b6e75b540449e92b4886f43607fa02 # v4.6.2
        with:
          name: darwin-${{ matrix.arch }}
          path: client

  publish:
    needs: [build, client]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
      packages: write
      # For signatures and attestations.
      id-token: write
      attestations: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@11bd71901bbe5b1630ceea73d27597364c9af683 # v4.2.2
      - uses: actions/download-artifact@d3f86a106a0bac45b974a628896c90dbdf5c8093 # v4.3.0
        with: {merge-multiple: true}
      - uses: sigstore/cosign-installer@faadad0cce49287aee09b3a48701e75088a2c6ad # v4.0.0
      - uses: anchore/sbom-action/download-syft@e22c389904149dbc22b58101806040fa8d37a610 # v0.24.0
      - name: Sign in to the registry
        run: |
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}" >>"$GITHUB_ENV"
          echo "VERSION=${GITHUB_REF_NAME#v}" >>"$GITHUB_ENV"
      - name: Push the image
        run: |
          for arch in amd64 arm64; do
            docker load --input "image/$arch.tar"
            docker tag "corepin:$arch" "$IMAGE:$VERSION-$arch"
            docker push "$IMAGE:$VERSION-$arch"
          done
          docker buildx imagetools create --tag "$IMAGE:$VERSION" "$IMAGE:$VERSION-amd64" "$IMAGE:$VERSION-arm64"
      - name: Push the chart
        run: |
          hack/package chart "$IMAGE" dist
          helm push "dist/corepin-$VERSION.tgz" "oci://${IMAGE%/*}/charts"
      - name: Package the clients
        run: |
          for platform in darwin-amd64 darwin-arm64; do hack/package client "$platform" "$platform" dist; done
          hack/package krew "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME" dist
      - name: Sign the image and the files
        run: |
          digest=$(docker buildx imagetools inspect "$IMAGE:$VERSION" --format '{{json .Manifest}}' | jq -r .digest)
          echo "DIGEST=$digest" >>"$GITHUB_ENV"
          hack/package sbom dist
          hack/package sign dist
          cosign sign --yes "$IMAGE@$digest"
          cosign attest --yes --type spdxjson --predicate "dist/corepin-$VERSION.spdx.json" "$IMAGE@$digest"
      - uses: actions/attest-build-provenance@e8998f949152b193b063cb0ec769d69d929409be # v2.4.0
        with: {subject-checksums: dist/SHA256SUMS}
      - uses: actions/attest-build-provenance@e8998f949152b193b063cb0ec769d69d929409be # v2.4.0
        with: {subject-name: "${{ env.IMAGE }}", subject-digest: "${{ env.DIGEST }}", push-to-registry: true}
      - name: Publish the files
        run: |
          gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes --notes "Image: \`$IMAGE@$DIGEST\`"
