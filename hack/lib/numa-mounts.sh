# shellcheck shell=bash
# The sections of hack/e2e-numa about what corepin mounts into containers. They use its helpers, and its shared pod `web`.
