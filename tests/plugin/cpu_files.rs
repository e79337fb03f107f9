//! The directory `/run/corepin`.
