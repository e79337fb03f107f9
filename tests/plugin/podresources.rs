//! The podresources API with CPU ids.
