//! Rates from CPU counters, for `top` and the metrics.
