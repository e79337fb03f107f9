# shellcheck shell=bash
# What every script here starts with.
set -euo pipefail

repo=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# Downloads and built images. Delete it to start afresh.
export COREPIN_CACHE=${COREPIN_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/corepin}
cache=$COREPIN_CACHE
mkdir -p "$cache"
PATH=$PATH:/usr/sbin:/sbin

say() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }
has() { command -v "$1" >/dev/null; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo --preserve-env env "PATH=$PATH" "$@"; fi
}

# quietly COMMAND...: shows its output only if it fails.
quietly() {
  local output
  output=$("$@" 2>&1) || { printf '%s\n' "$output" | tail -n 40 >&2; die "failed: $*"; }
}

# retry SECONDS COMMAND...: until it succeeds.
retry() {
  local deadline=$((SECONDS + $1))
  shift
  until "$@"; do
    ((SECONDS < deadline)) || return 1
    sleep "${retry_pause:-0.2}"
  done
}

# built CARGO_ARGUMENTS...: builds one test or benchmark, and prints the path of its executable.
built() {
  (cd "$repo" && cargo "$@" --locked --no-run --message-format=json-render-diagnostics) |
    grep -E '"kind":\["(test|bench)"\]' | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | tail -n 1
}

# pack_image NAME DIRECTORY ARCHIVE CONFIG_JSON: a one-layer image, as `docker save` would write it.
pack_image() {
  local work layer config architecture
  work=$(mktemp -d)
  tar --create --sort=name --mtime=@0 --numeric-owner --owner=0 --group=0 -C "$2" -f "$work/layer.tar" .
  layer=$(sha256sum <"$work/layer.tar" | cut -d' ' -f1)
  architecture=$(go_architecture)
  printf '{"architecture":"%s","os":"linux","config":%s,"rootfs":{"type":"layers","diff_ids":["sha256:%s"]}}' \
    "$architecture" "$4" "$layer" >"$work/config"
  config=$(sha256sum <"$work/config" | cut -d' ' -f1).json
  mv "$work/config" "$work/$config"
  printf '[{"Config":"%s","RepoTags":["%s"],"Layers":["layer.tar"]}]' "$config" "$1" >"$work/manifest.json"
  tar --create -C "$work" -f "$3.part" manifest.json "$config" layer.tar
  mv "$3.part" "$3"
  rm -r "$work"
}

go_architecture() {
  case $(uname -m) in
    x86_64) echo amd64 ;;
    aarch64) echo arm64 ;;
    *) uname -m ;;
  esac
}

# remove_cgroup NAME: removes that subtree from every hierarchy.
remove_cgroup() {
  local top
  for top in "/sys/fs/cgroup/$1" /sys/fs/cgroup/*/"$1"; do
    [[ ! -d $top ]] || retry 10 find "$top" -depth -type d -delete 2>/dev/null || say "could not remove $top"
  done
}
