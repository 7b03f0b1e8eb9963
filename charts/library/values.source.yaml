# The values that every chart has. A chart's own values.source.yaml adds to these, or gives one of them another default.
# `cargo xtask docs` turns the two into the chart's values.yaml, its values.schema.json and its reference page.
#
#   key       the dotted path
#   help      what it does
#   default   left out for a value that is unset by default
#   schema    JSON Schema keywords; the type is the default's, else text
#   required  needed as soon as any other value of its group is set

- key: cloudConfig.content
  help: The whole cloud-config as text, usually given with `--set-file`. The chart keeps it in a Secret.
  default: ""
- key: cloudConfig.secretName
  help: An existing Secret in the release's namespace that holds the cloud-config.
  default: ""
  schema: &name { pattern: "^([a-z0-9]([-a-z0-9.]*[a-z0-9])?)?$", maxLength: 253 }
- key: cloudConfig.secretKey
  help: The key of the cloud-config in that Secret.
  default: cloud-config
  schema: { pattern: "^[-._a-zA-Z0-9]+$" }

- key: clusterName
  help: Passed as `--cluster-name`. When taking over, keep the name that the old controller had.
  default: ""

- key: image.repository
  help: Where the image is. A released chart has its own here. Empty means the local name that `cargo xtask image` gives it.
  default: ""
  schema: { pattern: "^(([a-zA-Z0-9.-]+(:[0-9]+)?/)?[a-z0-9][a-z0-9._/-]*)?$" }
- key: image.tag
  help: Empty means the chart's `appVersion`.
  default: ""
  schema: { pattern: "^([a-zA-Z0-9_][a-zA-Z0-9_.-]{0,127})?$" }
- key: image.digest
  help: Pins the image. `cargo xtask image` prints it.
  default: ""
  schema: { pattern: "^(sha256:[0-9a-f]{64})?$" }
- key: image.pullPolicy
  help: When the kubelet pulls the image.
  default: IfNotPresent
  schema: { enum: [Always, IfNotPresent, Never] }
- key: imagePullSecrets
  help: Secrets for a private registry.
  default: []
  schema: { items: { type: object, required: [name] } }

- key: apiServer.host
  help: The API server's own address. Set it when no service proxy runs before the nodes are initialised, since the in-cluster address then times out.
  default: ""
  schema: { pattern: "^([a-zA-Z0-9.-]*|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*)$" }
- key: apiServer.port
  help: The port that goes with `apiServer.host`.
  default: 6443
  schema: { minimum: 1, maximum: 65535 }

- key: nodes.enabled
  help: Initialise Nodes, and delete those whose machine is gone. With false, the chart does not grant the rights for that.
  default: true
- key: nodes.refreshLabels
  help: Keep the type and zone labels current after a resize or a move.
  default: false
- key: nodes.taintOutOfService
  help: Give a stopped machine's Node the `out-of-service` taint, so that its pods and volumes move at once.
  default: false

- key: loadBalancers.enabled
  help: Serve Services of type LoadBalancer. With false, the chart does not grant the rights for that.
  default: true
- key: loadBalancers.class
  help: Also claim the Services of this `loadBalancerClass`.
  default: ""
- key: loadBalancers.ignoreClassless
  help: Leave Services with no class to another controller. Needs `loadBalancers.class`.
  default: false
- key: loadBalancers.drainCordonedNodes
  help: Take cordoned Nodes, Nodes that are being removed and stopped machines out of load balancers. Also grants the right to watch EndpointSlices.
  default: true
- key: loadBalancers.followEndpoints
  help: Under `externalTrafficPolicy` `Local`, list only the Nodes with a pod, where that loses fewer requests. Also grants the right to watch EndpointSlices.
  default: true
- key: loadBalancers.watchEndpoints
  help: Grant the right to watch EndpointSlices even if `drainCordonedNodes` and `followEndpoints` are false. Services that turn one on by annotation need it.
  default: false
- key: loadBalancers.readinessGate
  help: Serve the pod readiness gate `ccm.k8s.rs/load-balancer-ready`. Also grants the rights to watch pods and to patch their status.
  default: true
- key: loadBalancers.defaultAnnotations
  help: Annotations for the Services that lack them. Those for members and idle timeouts apply to every Service, and any other only to new Services.
  default: {}
  schema: { additionalProperties: { type: string } }
- key: loadBalancers.maxMembers
  help: Under `externalTrafficPolicy` `Cluster`, the most Nodes in one load balancer. 0 means the cloud's limit.
  default: 0
  schema: { minimum: 0, maximum: 100000 }
- key: loadBalancers.driftCheckPeriod
  help: How often every load balancer is compared with its Service, as a Go duration. `0s` turns it off.
  default: 10m
  schema: { pattern: "^(0|([0-9]+(\\.[0-9]+)?(ns|us|ms|s|m|h))+)$" }

- key: routes.clusterCidr
  help: The pod network, or one of each family. With it, and a route table in the cloud-config, every Node gets a route. Also grants the rights for that.
  default: ""
  schema: { pattern: "^([0-9a-fA-F:.]+/[0-9]+(,[0-9a-fA-F:.]+/[0-9]+)?)?$" }

- key: replicaCount
  help: Replicas, one per host. `auto` is two, or one when Helm finds a single matching Node as it installs or upgrades.
  default: auto
  schema: { type: [integer, string], minimum: 0, pattern: "^auto$" }
- key: leaseName
  help: The Lease in `kube-system` that elects the leader. The default is the Go controller's, so the two never act together. Rancher's Go provider does not use it.
  default: cloud-controller-manager
  schema: { pattern: "^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$", maxLength: 253 }
- key: securePort
  help: The host port for health checks and authenticated metrics.
  default: 10258
  schema: { minimum: 1024, maximum: 65535 }
- key: logging.verbosity
  help: Passed as `--v`.
  default: 0
  schema: { minimum: 0 }
- key: logging.format
  help: Passed as `--logging-format`.
  default: text
  schema: { enum: [text, json] }

- key: metrics.plainPort
  help: A host port that serves metrics over plain HTTP to anyone who can reach it. 0 turns it off.
  default: 0
  schema: { minimum: 0, maximum: 65535 }
- key: metrics.serviceMonitor.enabled
  help: Create a Prometheus Operator ServiceMonitor, and the headless Service that it selects.
  default: false
- key: metrics.serviceMonitor.labels
  help: The labels by which your Prometheus selects it.
  default: {}
  schema: &texts { additionalProperties: { type: string } }
- key: metrics.alerts.enabled
  help: Create a PrometheusRule with alerts. Needs the ServiceMonitor.
  default: false
- key: metrics.alerts.labels
  help: The labels by which your Prometheus selects it.
  default: {}
  schema: *texts
- key: metrics.dashboard.enabled
  help: Create a ConfigMap with a Grafana dashboard. Needs the ServiceMonitor.
  default: false
- key: metrics.dashboard.labels
  help: The labels by which Grafana's sidecar finds it.
  default: { grafana_dashboard: "1" }
  schema: *texts

- key: podDisruptionBudget.enabled
  help: Let a drain evict only one replica at a time.
  default: false
- key: resources
  help: The requests fit 1,000 Nodes and 500 Services, and the limit fits 5,000 Nodes.
  default: { requests: { cpu: 10m, memory: 40Mi }, limits: { memory: 256Mi } }
- key: nodeSelector
  help: Which Nodes may run the controller. Never select a label that it sets itself, such as the zone.
  default: { kubernetes.io/os: linux }
  schema: *texts
- key: affinity
  help: Empty means that control-plane Nodes are preferred, and that replicas never share a host.
  default: {}
- key: tolerations
  help: If empty, the pods tolerate every taint, since a new cluster's Nodes can have any. They tolerate `unreachable` for two minutes only.
  default: []
  schema: &objects { items: { type: object } }
- key: priorityClassName
  help: The pods' priority class.
  default: system-cluster-critical
  schema: *name
- key: podAnnotations
  help: Added to the pods.
  default: {}
  schema: *texts
- key: podLabels
  help: Added to the pods.
  default: {}
  schema: *texts
- key: podSecurityContext
  help: Merged into the pod's security context. That sets user and group 65532, and the runtime's seccomp profile.
  default: {}
- key: serviceAccount.annotations
  help: Added to the ServiceAccount.
  default: {}
  schema: *texts
- key: rbac.extraRules
  help: More rules for the ClusterRole.
  default: []
  schema: *objects
- key: nameOverride
  help: The name of the Deployment, the ServiceAccount and the roles.
  default: ""
  schema: { pattern: "^([a-z]([-a-z0-9]*[a-z0-9])?)?$", maxLength: 53 }

- key: enabled
  help: For a parent chart's `condition`. This chart does not read it.
  schema: { type: boolean }

- key: extraArgs
  help: More flags, after the chart's own. Kubernetes expands `$(NAME)` in them.
  default: []
  schema: { items: { type: string } }
- key: extraEnv
  help: More environment variables in the form of a container's `env`, such as `HTTPS_PROXY` or `SSL_CERT_FILE`.
  default: []
  schema: &named { items: { type: object, required: [name] } }
- key: extraVolumes
  help: More volumes, such as one with a private CA.
  default: []
  schema: *named
- key: extraVolumeMounts
  help: Where `extraVolumes` are mounted in the controller's container.
  default: []
  schema: *named
