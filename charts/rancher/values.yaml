# Written by `cargo xtask docs` from values.source.yaml.

cattle: {}
  # The Cattle API of the environment. The `cattle` values become the cloud-config.
  # url:
  # An environment API key. Leave both keys unset for a server with access control off.
  # accessKey:
  # The secret of that API key.
  # secretKey:
  # The metadata service. Unset means the controller's default, and empty turns it off.
  # metadataUrl:

cloudConfig:
  # The whole cloud-config as text, usually given with `--set-file`. The chart keeps it in a Secret.
  content: ""
  # An existing Secret in the release's namespace that holds the cloud-config.
  secretName: ""
  # The key of the cloud-config in that Secret.
  secretKey: "cloud-config"

# Passed as `--cluster-name`. When taking over, keep the name that the old controller had.
clusterName: ""

image:
  # Where the image is. A released chart has its own here. Empty means the local name that `cargo xtask image` gives it.
  repository: ""
  # Empty means the chart's `appVersion`.
  tag: ""
  # Pins the image. `cargo xtask image` prints it.
  digest: ""
  # When the kubelet pulls the image.
  pullPolicy: "IfNotPresent"

# Secrets for a private registry.
imagePullSecrets: []

apiServer:
  # The API server's own address. Set it when no service proxy runs before the nodes are initialised, since the in-cluster address then times out.
  host: ""
  # The port that goes with `apiServer.host`.
  port: 6443

nodes:
  # Initialise Nodes, and delete those whose machine is gone. With false, the chart does not grant the rights for that.
  enabled: true
  # Keep the type and zone labels current after a resize or a move.
  refreshLabels: false
  # Give a stopped machine's Node the `out-of-service` taint, so that its pods and volumes move at once.
  taintOutOfService: false

loadBalancers:
  # Serve Services of type LoadBalancer. With false, the chart does not grant the rights for that.
  enabled: true
  # Also claim the Services of this `loadBalancerClass`.
  class: ""
  # Leave Services with no class to another controller. Needs `loadBalancers.class`.
  ignoreClassless: false
  # Take cordoned Nodes, Nodes that are being removed and stopped machines out of load balancers. Also grants the right to watch EndpointSlices.
  drainCordonedNodes: true
  # Under `externalTrafficPolicy` `Local`, list only the Nodes with a pod, where that loses fewer requests. Also grants the right to watch EndpointSlices.
  followEndpoints: true
  # Grant the right to watch EndpointSlices even if `drainCordonedNodes` and `followEndpoints` are false. Services that turn one on by annotation need it.
  watchEndpoints: false
  # Serve the pod readiness gate `ccm.k8s.rs/load-balancer-ready`. Also grants the rights to watch pods and to patch their status.
  readinessGate: true
  # Annotations for the Services that lack them. Those for members and idle timeouts apply to every Service, and any other only to new Services.
  defaultAnnotations: {}
  # Under `externalTrafficPolicy` `Cluster`, the most Nodes in one load balancer. 0 means the cloud's limit.
  maxMembers: 0
  # How often every load balancer is compared with its Service, as a Go duration. `0s` turns it off.
  driftCheckPeriod: "10m"

routes:
  # The pod network, or one of each family. With it, and a route table in the cloud-config, every Node gets a route. Also grants the rights for that.
  clusterCidr: ""

# Replicas, one per host. `auto` is two, or one when Helm finds a single matching Node as it installs or upgrades.
replicaCount: "auto"

# The Lease in `kube-system` that elects the leader. The default is the Go controller's, so the two never act together. Rancher's Go provider does not use it.
leaseName: "cloud-controller-manager"

# The host port for health checks and authenticated metrics.
securePort: 10258

logging:
  # Passed as `--v`.
  verbosity: 0
  # Passed as `--logging-format`.
  format: "text"

metrics:
  # A host port that serves metrics over plain HTTP to anyone who can reach it. 0 turns it off.
  plainPort: 0
  serviceMonitor:
    # Create a Prometheus Operator ServiceMonitor, and the headless Service that it selects.
    enabled: false
    # The labels by which your Prometheus selects it.
    labels: {}
  alerts:
    # Create a PrometheusRule with alerts. Needs the ServiceMonitor.
    enabled: false
    # The labels by which your Prometheus selects it.
    labels: {}
  dashboard:
    # Create a ConfigMap with a Grafana dashboard. Needs the ServiceMonitor.
    enabled: false
    # The labels by which Grafana's sidecar finds it.
    labels:
      grafana_dashboard: "1"

podDisruptionBudget:
  # Let a drain evict only one replica at a time.
  enabled: false

# The requests fit 1,000 Nodes and 500 Services, and the limit fits 5,000 Nodes.
resources:
  limits:
    memory: 256Mi
  requests:
    cpu: 10m
    memory: 40Mi

# Which Nodes may run the controller. Never select a label that it sets itself, such as the zone.
nodeSelector:
  kubernetes.io/os: linux

# Empty means that control-plane Nodes are preferred, and that replicas never share a host.
affinity: {}

# If empty, the pods tolerate every taint, since a new cluster's Nodes can have any. They tolerate `unreachable` for two minutes only.
tolerations: []

# The pods' priority class.
priorityClassName: "system-cluster-critical"

# Added to the pods.
podAnnotations: {}

# Added to the pods.
podLabels: {}

# Merged into the pod's security context. That sets user and group 65532, and the runtime's seccomp profile.
podSecurityContext: {}

serviceAccount:
  # Added to the ServiceAccount.
  annotations: {}

rbac:
  # More rules for the ClusterRole.
  extraRules: []

# The name of the Deployment, the ServiceAccount and the roles.
nameOverride: ""

# For a parent chart's `condition`. This chart does not read it.
# enabled:

# More flags, after the chart's own. Kubernetes expands `$(NAME)` in them.
extraArgs: []

# More environment variables in the form of a container's `env`, such as `HTTPS_PROXY` or `SSL_CERT_FILE`.
extraEnv: []

# More volumes, such as one with a private CA.
extraVolumes: []

# Where `extraVolumes` are mounted in the controller's container.
extraVolumeMounts: []
