//! KubeVirt's pods.
