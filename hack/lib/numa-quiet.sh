# shellcheck shell=bash
# The sections of hack/e2e-numa about quiet CPUs. They use its helpers, and its shared pod `web`.
