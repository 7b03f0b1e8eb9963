//! The Kubernetes cloud controller manager for Harvester.
