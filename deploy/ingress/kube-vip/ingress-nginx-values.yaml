# Values of the ingress-nginx chart on Harvester or darvaza. See docs/guides/ingress.md.
controller:
  service:
    externalTrafficPolicy: Local
    annotations:
      ccm.k8s.rs/address-name: ingress
      ccm.k8s.rs/keep-address: "true"
