# The values of the charts that can install kube-vip. values.source.yaml explains the format.
# The names are those of kube-vip's own chart, so that its values carry over.

- key: kube-vip.enabled
  help: Deploy kube-vip, which announces the addresses. Without one, nothing responds on them.
  default: false
- key: kube-vip.admissionPolicy
  help: On Kubernetes 1.30 or later, reject the changes to a Service that kube-vip would act on before the controller can refuse them.
  default: true
- key: kube-vip.image.repository
  help: kube-vip's image.
  default: ghcr.io/kube-vip/kube-vip
  schema: { minLength: 1 }
- key: kube-vip.image.tag
  help: Its tag.
  default: v1.2.3
  schema: { minLength: 1 }
- key: kube-vip.image.pullPolicy
  help: When the kubelet pulls it.
  default: IfNotPresent
  schema: { enum: [Always, IfNotPresent, Never] }
- key: kube-vip.imagePullSecrets
  help: If empty, kube-vip uses `imagePullSecrets`.
  default: []
  schema: &objects { items: { type: object } }
- key: kube-vip.env
  help: "kube-vip's settings. `svc_election` is true on a new release, and an upgrade keeps what the release has. With false, one leader announces every address."
  default: {}
  schema: { additionalProperties: { type: [string, boolean, integer] } }
- key: kube-vip.envValueFrom
  help: More settings by name, each in the form of a container's `valueFrom`.
  default: {}
  schema: { additionalProperties: { type: object } }
- key: kube-vip.envFrom
  help: More settings in the form of a container's `envFrom`.
  default: []
  schema: *objects
- key: kube-vip.config.address
  help: The control plane's address, for `cp_enable`.
  default: ""
- key: kube-vip.nodeSelector
  help: Which Nodes may run it.
  default: {}
  schema: &texts { additionalProperties: { type: string } }
- key: kube-vip.affinity
  help: If empty, kube-vip runs on every Node. On Harvester with one leader, it runs only on control-plane Nodes.
  default: {}
- key: kube-vip.tolerations
  help: If empty, kube-vip tolerates every taint.
  default: []
  schema: *objects
- key: kube-vip.priorityClassName
  help: Its pods' priority class.
  default: ""
- key: kube-vip.resources
  help: Its requests and limits.
  default: {}
- key: kube-vip.securityContext
  help: Its container's security context.
  default: { capabilities: { add: [NET_ADMIN, NET_RAW], drop: [ALL] } }
- key: kube-vip.extraLabels
  help: Added to its pods.
  default: {}
  schema: *texts
- key: kube-vip.podAnnotations
  help: Added to its pods.
  default: {}
  schema: *texts
- key: kube-vip.podMonitor.enabled
  help: Create a Prometheus Operator PodMonitor for it.
  default: false
- key: kube-vip.podMonitor.labels
  help: The labels by which your Prometheus selects that.
  default: {}
  schema: *texts
- key: kube-vip.podMonitor.annotations
  help: Added to the PodMonitor.
  default: {}
  schema: *texts
