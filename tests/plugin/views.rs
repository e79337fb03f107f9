//! `top`, the metrics for each container, and the history.
