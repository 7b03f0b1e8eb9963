# Added to ../library/values.source.yaml, which explains the format.
# The odd names are those of the Go controller's chart, so that its values carry over.

- key: cloudConfigPath
  help: The path of a kubeconfig for Harvester on every host, used when no Secret holds one. Often only root may read that file, so the pod then runs as user 0 with no capability. `podSecurityContext.runAsUser` overrides that.
  default: /var/lib/rancher/rke2/etc/config-files/cloud-provider-config
  schema: &path { pattern: "^(/.*)?$" }
- key: cloudConfig.hostPath
  help: Another name for `cloudConfigPath`, used when that is empty.
  default: /var/lib/rancher/rke2/etc/config-files/cloud-provider-config
  schema: *path
- key: replicasCount
  help: Another name for `replicaCount`, which it overrides.
  schema: { type: integer, minimum: 0 }

- key: global.cattle.clusterName
  help: Set by Rancher. Overrides `clusterName`.
  default: ""
- key: global.cattle.systemDefaultRegistry
  help: Set by Rancher. Replaces the registry of both images.
  default: ""

- key: harvester.managementNetwork
  help: The network whose NIC gives a Node its addresses, as `namespace/name`. Empty means the first one.
  default: ""
- key: harvester.nodeIpCidr
  help: The range from which a Node's InternalIP is chosen. At most one CIDR per family, separated by a comma.
  default: ""

- key: fullnameOverride
  help: Accepted, and without effect, as in the Go controller's chart.
  default: ""
- key: serviceAccount.name
  help: Accepted, and without effect, as in the Go controller's chart.
  default: ""

- key: kube-vip.enabled
  default: true
- key: kube-vip.image.repository
  default: rancher/mirrored-kube-vip-kube-vip-iptables
- key: kube-vip.env
  default:
    vip_interface: ""
    vip_arp: "true"
    vip_subnet: "32"
    vip_leaderelection: "false"
    svc_enable: "true"
    lb_enable: "true"
    lb_port: "6443"
    cp_enable: "false"
    prometheus_server: ":2112"
- key: kube-vip.tolerations
  default:
    - { effect: NoSchedule, key: node-role.kubernetes.io/control-plane, operator: Exists }
    - { effect: NoExecute, key: node-role.kubernetes.io/etcd, operator: Exists }
