//! A framework for Kubernetes cloud controller managers.
