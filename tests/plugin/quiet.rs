//! Interrupts, workqueues and wake latency.
