//! The directory `/run/corepin` in real containers.
