apiVersion: v2
name: ccm-rancher
description: The Kubernetes cloud controller manager for Rancher 1.x
type: application
version: 0.3.0
appVersion: 0.3.0
dependencies:
  # `cargo xtask docs` packs it into charts/, so this folder works wherever it is copied.
  - name: ccm-library
    version: 0.3.0
