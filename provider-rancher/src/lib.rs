//! The Kubernetes cloud controller manager for Rancher.
