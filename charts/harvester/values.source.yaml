# Added to ../library/values.source.yaml, which explains the format.
# The odd names are those of the Go controller's chart, so that its values carry over.

- key: cloudConfigPath
  help: A kubeconfig for Harvester on every host, used when no Secret holds one. The pod then runs as user 0 with no capability, since the file may be for root alone, unless `podSecurityContext.runAsUser` is set.
  default: /var/lib/rancher/rke2/etc/config-files/cloud-provider-config
  schema: &path { pattern: "^(/.*)?$" }
- key: cloudConfig.hostPath
  help: The same, used when `cloudConfigPath` is empty.
  default: /var/lib/rancher/rke2/etc/config-files/cloud-provider-config
  schema: *path
- key: replicasCount
  help: Another name for `replicaCount`, which it overrides.
  schema: { type: integer, minimum: 0 }

- key: global.cattle.clusterName
  help: Set by Rancher. Overrides `clusterName`.
  default: ""
- key: global.cattle.systemDefaultRegistry
  help: Set by Rancher. Goes in front of both image names.
  default: ""

- key: harvester.managementNetwork
  help: The network whose NIC gives a Node its addresses, as `namespace/name`. Empty means the first one.
  default: ""
- key: harvester.nodeIpCidr
  help: Picks the InternalIP. At most one CIDR per family, separated by a comma.
  default: ""

- key: kube-vip.enabled
  help: Deploy kube-vip, which announces the addresses. Without one, no Service gets an external IP.
  default: true
- key: kube-vip.image.repository
  help: kube-vip's image.
  default: rancher/mirrored-kube-vip-kube-vip-iptables
  schema: { minLength: 1 }
- key: kube-vip.image.tag
  help: Its tag.
  default: v1.2.3
  schema: { minLength: 1 }
- key: kube-vip.image.pullPolicy
  help: When the kubelet pulls it.
  default: IfNotPresent
  schema: { enum: [Always, IfNotPresent, Never] }
- key: kube-vip.env
  help: "kube-vip's settings. `externalTrafficPolicy: Local` needs `svc_election`, and an affinity that includes the workers."
  default:
    vip_interface: ""
    vip_arp: "true"
    vip_subnet: "32"
    vip_leaderelection: "false"
    svc_enable: "true"
    svc_election: "false"
    lb_enable: "true"
    lb_port: "6443"
    cp_enable: "false"
  schema: { additionalProperties: { type: [string, boolean, integer] } }
- key: kube-vip.nodeSelector
  help: Which Nodes may run it.
  default: { kubernetes.io/os: linux }
  schema: { additionalProperties: { type: string } }
- key: kube-vip.affinity
  help: Empty means control-plane Nodes only.
  default: {}
- key: kube-vip.tolerations
  help: Empty means every taint.
  default: []
  schema: { items: { type: object } }
- key: kube-vip.resources
  help: Its requests and limits.
  default: {}
