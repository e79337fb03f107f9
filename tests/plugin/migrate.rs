//! `corepin migrate`.
