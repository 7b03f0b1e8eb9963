apiVersion: v2
name: ccm-cloudstack
description: The Kubernetes cloud controller manager for Apache CloudStack
type: application
version: 0.3.0
appVersion: 0.3.0
dependencies:
  # `cargo xtask docs` packs it into charts/, so this folder works wherever it is copied.
  - name: ccm-library
    version: 0.3.0
