# Values of the Traefik chart on CloudStack. See docs/guides/ingress.md.
service:
  spec:
    externalTrafficPolicy: Cluster
  annotations:
    ccm.k8s.rs/address-name: ingress
    ccm.k8s.rs/keep-address: "true"
    service.beta.kubernetes.io/cloudstack-load-balancer-proxy-protocol: "true"
# Whose PROXY header is believed. It must cover the load balancer and the Nodes.
ports:
  web:
    proxyProtocol:
      trustedIPs: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
  websecure:
    proxyProtocol:
      trustedIPs: [10.0.0.0/8, 172.16.0.0/12, 192.168.0.0/16]
