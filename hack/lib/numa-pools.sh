# shellcheck shell=bash
# The sections of hack/e2e-numa about homes, the reserved pool, mixed containers, room to grow and lending. They use its helpers, and its shared pod `web`.
