# Makes a Kustomization wait for each Service's LoadBalancerReady condition. It needs Flux 2.5.
# Copy `wait` and `healthCheckExprs` into the Kustomization of your own Services.
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: shop
  namespace: flux-system
spec:
  interval: 10m
  sourceRef: { kind: GitRepository, name: flux-system }
  path: ./shop
  prune: true
  wait: true
  timeout: 10m
  healthCheckExprs:
    - apiVersion: v1
      kind: Service
      failed: >-
        has(status.conditions) && status.conditions.exists(it,
          it.type == 'LoadBalancerReady' && it.status == 'False' && !(it.reason in ['Provisioning', 'Deleting', 'Paused']))
      # Another controller's Service has no such condition, so there the address decides.
      current: >-
        spec.type != 'LoadBalancer' || (has(status.loadBalancer.ingress) && (!has(status.conditions) ||
          status.conditions.all(it, it.type != 'LoadBalancerReady' || it.status == 'True')))
