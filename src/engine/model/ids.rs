//! The names of containers, pods and claims. Each has a type of its own, so that one cannot stand for another.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

macro_rules! id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(Arc<str>);

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl<T: Into<Arc<str>>> From<T> for $name {
            fn from(text: T) -> Self {
                Self(text.into())
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str(&self.0)
            }
        }
    };
}

id! {
    /// One instance of a container. A restart has a new id.
    ContainerId
}
id! {
    /// A pod, for all its life.
    PodUid
}
id! {
    /// The runtime's sandbox for a pod. kubelet can replace a pod's sandbox.
    SandboxId
}
id! {
    /// A ResourceClaim.
    ClaimUid
}
