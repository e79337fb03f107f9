//! Rescheduling, the start-up taint, the node condition, the CpuMap and `kubectl corepin`.
