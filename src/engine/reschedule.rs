//! When a refused pod is handed back to its controller.
