//! The Kubernetes cloud controller manager for STACKIT.
