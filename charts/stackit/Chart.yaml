apiVersion: v2
name: ccm-stackit
description: The Kubernetes cloud controller manager for STACKIT
type: application
version: 0.1.0
appVersion: 0.1.0
dependencies:
  # charts/ccm-library links to it, so nothing has to be fetched.
  - name: ccm-library
    version: 0.1.0
