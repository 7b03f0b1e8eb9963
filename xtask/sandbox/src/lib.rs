//! A real Kubernetes control plane on loopback, and what the cloud simulators share.
