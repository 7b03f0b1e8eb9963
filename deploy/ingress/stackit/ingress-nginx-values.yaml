# Values of the ingress-nginx chart on STACKIT. See docs/guides/ingress.md.
controller:
  service:
    externalTrafficPolicy: Cluster
    annotations:
      ccm.k8s.rs/address-name: ingress
      ccm.k8s.rs/keep-address: "true"
      lb.stackit.cloud/tcp-proxy-protocol: "true"
      lb.stackit.cloud/ip-mode-proxy: "true"
  config:
    use-proxy-protocol: "true"
    # Whose PROXY header is believed. It must cover the load balancer and the Nodes.
    proxy-real-ip-cidr: 10.0.0.0/8,172.16.0.0/12,192.168.0.0/16
