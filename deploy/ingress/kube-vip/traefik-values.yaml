# Values of the Traefik chart on Harvester or darvaza. See docs/guides/ingress.md.
service:
  spec:
    externalTrafficPolicy: Local
  annotations:
    ccm.k8s.rs/address-name: ingress
    ccm.k8s.rs/keep-address: "true"
