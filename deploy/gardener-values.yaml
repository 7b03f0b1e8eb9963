# Values of Gardener's STACKIT extension. It keeps its own Deployment and flags, and gets our image.

imageVectorOverwrite: |
  images:
    - name: stackit-cloud-controller-manager
      repository: registry.example/team/ccm-stackit
      tag: 0.3.0
      targetVersion: 1.34.x # One entry for each targetVersion in the extension's images.yaml.
