# shellcheck shell=bash
# Runs a command beside a container runtime that has its own sockets, directories and cgroup, in new mount, network and
# PID namespaces, so that nothing of it outlives the command. COREPIN_OCI_RUNTIME names a program to use in place of runc.
#
# The caller defines `find_runtime NAME`, `prepare_runtime`, `exec_runtime` and `import_image`, and ends with `main "$@"`.
# shellcheck source=hack/lib/fetch.sh
source "$(dirname "${BASH_SOURCE[0]}")/fetch.sh"

inside() {
  # shellcheck disable=SC2034 # for the caller's functions
  bin=$1 runc=$2 image=$3 work=$4
  shift 4
  mount -t tmpfs -o size=2g tmpfs "$work"
  mkdir -p "$work"/{cni,plugins,plugins.d}
  export COREPIN_TEST_CRI_SOCKET=$work/cri.sock COREPIN_TEST_NRI_SOCKET=$work/nri/nri.sock
  export COREPIN_TEST_IMAGE=$busybox_image COREPIN_TEST_PLUGIN_DIR=$work/plugins
  export COREPIN_TEST_KILL_RUNTIME="kill -9 \$(cat $work/pid)"
  prepare_runtime
  while true; do
    exec_runtime &
    echo $! >"$work/pid"
    wait $! || sleep 0.1
  done &>"$work/log" &
  local status=0
  retry 30 test -S "$COREPIN_TEST_CRI_SOCKET" && import_image >>"$work/log" 2>&1 && "$@" || status=$?
  ((status == 0)) || { say "the end of the runtime's log:" && tail -n 15 "$work/log" | cut -c1-300 >&2; }
  return "$status"
}

outside() {
  local status=0
  work=$(mktemp -d -t corepin.XXXXXX)
  export COREPIN_TEST_CGROUP=corepin-test-$$
  trap 'remove_cgroup "$COREPIN_TEST_CGROUP"; rmdir "$work"' EXIT
  unshare --mount --net --pid --fork --mount-proc --kill-child "$0" --inside "${@:1:3}" "$work" "${@:4}" || status=$?
  exit "$status"
}

main() {
  case ${1-} in
    --inside) inside "${@:2}" ;;
    --outside) outside "${@:2}" ;;
    *)
      (($# >= 2)) || die "$(sed -n '2s/^# //p' "$0")"
      local program
      program=$(find_runtime "$1")
      runc=${COREPIN_OCI_RUNTIME:-$(runc_path)}
      image=$(busybox_archive)
      say "starting a private $("$program" --version 2>/dev/null | sed -n 1p | cut -d' ' -f1,3), with $("$runc" --version | sed -n 1p)"
      as_root "$0" --outside "$(dirname "$program")" "$runc" "$image" "${@:2}"
      ;;
  esac
}
