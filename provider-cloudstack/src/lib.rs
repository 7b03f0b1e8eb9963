//! The Kubernetes cloud controller manager for CloudStack.
