#!/usr/bin/env bash
# One row of `hack/e2e-dra scheduling`, on a control plane of its own.
# shellcheck source=hack/lib/guest.sh
source "$(dirname "$0")/guest.sh"

work=$(mktemp -d -p /dev/shm)
trap '{ jobs -p | xargs -r kill -9; wait; } 2>/dev/null || true; rm -rf "$work"' EXIT
ip link set lo up
feature_gates=DRAConsumableCapacity=true
control_plane_up
retry 60 kubectl get serviceaccount default &>/dev/null
TMPDIR=$work "$COREPIN_DRA_PROGRAMS" scheduling "$@"
