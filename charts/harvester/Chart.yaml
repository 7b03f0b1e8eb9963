apiVersion: v2
name: ccm-harvester
description: The Kubernetes cloud controller manager for Harvester
type: application
version: 0.1.0
appVersion: 0.1.0
dependencies:
  # charts/ccm-library links to it, so nothing has to be fetched.
  - name: ccm-library
    version: 0.1.0
