# Values of the ingress-nginx chart on Rancher 1.x. See docs/guides/ingress.md.
controller:
  service:
    externalTrafficPolicy: Cluster
