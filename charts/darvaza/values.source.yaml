# Added to ../library/values.source.yaml, which explains the format.

- key: darvaza
  help: The cloud-config as values, with the inventory and the address pools. With no cloud-config at all, Nodes are initialised from what their kubelets report.
  default: {}
  schema:
    additionalProperties: false
    properties:
      nodeSelector: &text { type: [string, number, boolean, "null"] }
      pools:
        type: [array, "null"]
        items:
          type: object
          additionalProperties: false
          required: [name, addresses]
          properties:
            name: *text
            addresses: { type: array, minItems: 1, items: { type: string } }
            namespaces: &texts { type: [array, "null"], items: *text }
            serviceSelectors: *texts
            autoAssign: *text
            priority: *text
      machines:
        type: [array, "null"]
        items:
          type: object
          additionalProperties: false
          required: [name]
          properties:
            name: *text
            internalIPs: *texts
            externalIPs: *texts
            zone: *text
            region: *text
            type: *text
            labels: { type: [object, "null"], additionalProperties: *text }

- key: announce.mode
  help: How kube-vip announces. `arp` needs the Nodes and the addresses on one network; `bgp` needs the values below.
  default: arp
  schema: { enum: [arp, bgp] }
- key: announce.interface
  help: The interface to announce on, whose address is also the BGP router ID. Empty means that of the default route.
  default: ""
- key: announce.bgp.asn
  help: The Nodes' autonomous system.
  default: 65000
  schema: { minimum: 1, maximum: 4294967295 }
- key: announce.bgp.peers
  help: The routers, each as `address:ASN`.
  default: []
  schema: { items: { type: string, pattern: "^[^,]+:[0-9]+(:[^,]*)?$" } }

# A cloud's controller, or the one in k3s and RKE2, may run on the same hosts.
- key: leaseName
  default: ccm-darvaza
- key: securePort
  default: 10268

- key: kube-vip.priorityClassName
  default: system-node-critical
- key: kube-vip.nodeSelector
  default: { kubernetes.io/os: linux }
