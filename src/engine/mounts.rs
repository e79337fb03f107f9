//! Which containers get a mount from corepin.
