//! The file that keeps the history across a restart.
