# shellcheck shell=bash
# Getting the programs that tests run against. They are unpacked into the cache, not installed,
# so a containerd or Docker that is already on the machine is left alone. Each function prints a path.
# shellcheck source=hack/lib/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/common.sh"
shopt -s inherit_errexit

busybox_image=localhost/corepin-busybox:1
kubernetes_version=1.34.3

is_debian() { grep -qx 'ID=debian' /etc/os-release; }

debian_mirror() {
  # shellcheck disable=SC2016 # apt fills in the field
  apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -m1 -E '/debian/?$' ||
    die "found no Debian mirror in this machine's apt sources"
}

# suite_apt SUITE APT_COMMAND ARGUMENTS...: apt with package lists of its own; "host" is this machine's release.
suite_apt() {
  local state=$cache/apt/$1 options
  options=(-o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state" -o "APT::Sandbox::User=$(id -un)" -o Debug::NoLocking=1)
  mkdir -p "$state/lists/partial" "$state/archives/partial"
  if [[ $1 != host ]]; then
    echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $(debian_mirror) $1 main" >"$state/sources.list"
    options+=(-o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=- -o Dir::State::status=/dev/null)
  fi
  if [[ -z $(find "$state" -name updated -mmin -600) ]]; then
    # One unreachable source among the machine's own need not matter.
    apt-get "${options[@]}" update -qq >&2 || true
    touch "$state/updated"
  fi
  "$2" "${options[@]}" "${@:3}"
}

# deb SUITE PACKAGE: the directory that it is unpacked in.
deb() {
  local dir=$cache/debs/$1-$2
  if [[ ! -d $dir ]]; then
    say "downloading the package $2 ($1) into $dir"
    rm -rf "$dir.part" && mkdir -p "$dir.part"
    (cd "$dir.part" && quietly suite_apt "$1" apt-get download "$2" && dpkg-deb -x ./*.deb . && rm ./*.deb)
    mv "$dir.part" "$dir"
  fi
  echo "$dir"
}

# download URL FILE
download() {
  if [[ ! -f $2 ]]; then
    say "downloading $1 to $2"
    mkdir -p "$(dirname "$2")"
    curl --fail --silent --show-error --location --output "$2.part" "$1"
    chmod +x "$2.part" && mv "$2.part" "$2"
  fi
}

# conda PACKAGE[=VERSION]...: the bin directory that they share.
conda() {
  local names=$* dir
  dir=$cache/conda/${names//[= ]/-}
  if [[ ! -e $dir/complete ]]; then
    has micromamba || die "$1 is needed; put it on PATH, or install micromamba so that it can be fetched"
    say "downloading $* from conda-forge into $dir"
    quietly micromamba create --yes --quiet --prefix "$dir" --channel conda-forge "$@"
    touch "$dir/complete"
  fi
  echo "$dir/bin"
}

# install_packages PROGRAM:PACKAGE...: for the few that have to be installed system-wide.
install_packages() {
  local pair missing=()
  for pair in "$@"; do
    has "${pair%%:*}" || [[ -e ${pair%%:*} ]] || missing+=("${pair#*:}")
  done
  ((${#missing[@]})) || return 0
  has apt-get || die "please install: ${missing[*]}"
  say "installing with apt: ${missing[*]}"
  as_root apt-get update -qq >&2 || true
  quietly as_root env DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends "${missing[@]}"
}

# containerd_dir 2.1|1.7
containerd_dir() {
  local suite release
  case $1 in
    2.1) suite=forky release=2.1.9 ;;
    1.7) suite=trixie release=1.7.34 ;;
    *) die "containerd $1 is not one of 2.1 and 1.7, nor a directory that holds a containerd" ;;
  esac
  if is_debian; then
    echo "$(deb "$suite" containerd)/usr/bin"
    return
  fi
  local dir=$cache/upstream/containerd-$release
  download "https://github.com/containerd/containerd/releases/download/v$release/containerd-static-$release-linux-$(go_architecture).tar.gz" "$dir/release.tgz"
  [[ -d $dir/bin ]] || tar -xzf "$dir/release.tgz" -C "$dir"
  echo "$dir/bin"
}

runc_path() {
  if has runc; then
    command -v runc
  elif has apt-get; then
    find "$(deb host runc)" -type f -name runc -perm -u+x | head -n 1
  else
    download "https://github.com/opencontainers/runc/releases/download/v1.3.0/runc.$(go_architecture)" "$cache/upstream/runc"
    echo "$cache/upstream/runc"
  fi
}

# Only Debian has a package of gVisor's runsc, so elsewhere this prints nothing.
runsc_path() {
  ! is_debian || echo "$(deb trixie runsc)/usr/bin/runsc"
}

# The workload and sandbox image of every test: a static busybox that sleeps.
busybox_archive() {
  local archive=$cache/busybox.tar program root applet
  if [[ ! -f $archive ]]; then
    if has apt-get; then
      program=$(find "$(deb host busybox-static)" -type f -name busybox -perm -u+x | head -n 1)
    elif has busybox && ! ldd "$(command -v busybox)" &>/dev/null; then
      program=$(command -v busybox)
    else
      program=$cache/upstream/busybox
      download "https://busybox.net/downloads/binaries/1.35.0-$(uname -m)-linux-musl/busybox" "$program"
    fi
    root=$(mktemp -d) && chmod 755 "$root"
    install -D "$program" "$root/bin/busybox"
    for applet in sh sleep cat grep true false; do ln -s busybox "$root/bin/$applet"; done
    pack_image "$busybox_image" "$root" "$archive" '{"Env":["PATH=/bin"],"Cmd":["/bin/sleep","2147483647"]}'
    rm -r "$root"
  fi
  echo "$archive"
}

# use_tools NAME...: puts each on PATH, unless it is there already.
use_tools() {
  local tool dir
  for tool in "$@"; do
    has "$tool" && continue
    case $tool in
      kind) dir=$(deb forky kind)/usr/bin ;;
      etcd) dir=$(deb forky etcd-server)/usr/bin ;;
      kubectl) dir=$(conda "kubernetes-client=$kubernetes_version") ;;
      kube-apiserver) dir=$(conda "kubernetes-server=$kubernetes_version") ;;
      actionlint | cargo-deny | cosign | grpcurl | syft) dir=$(conda "$tool") ;;
      helm) dir=$(conda kubernetes-helm) ;;
      promtool | prometheus) dir=$(deb host prometheus)/usr/bin ;;
      shellcheck)
        has apt-get || die "please install shellcheck"
        dir=$(deb host shellcheck)/usr/bin
        ;;
    esac
    PATH=$PATH:$dir
    has "$tool" || die "please install $tool"
  done
}
