# Values of the Traefik chart on Rancher 1.x. See docs/guides/ingress.md.
service:
  spec:
    externalTrafficPolicy: Cluster
