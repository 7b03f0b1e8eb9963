//! The Kubernetes cloud controller manager for darvaza.
