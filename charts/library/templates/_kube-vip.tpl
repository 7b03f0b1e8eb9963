{{/* "true" if the chart installs kube-vip, which announces the addresses that the controller only chooses. */}}
{{- define "ccm.hasKubeVip" -}}
{{- if and (index .Values "kube-vip" | default dict).enabled .Values.loadBalancers.enabled }}true{{ end -}}
{{- end }}

{{/* The classes of the Services that are ours as a JSON list, where "" stands for none. */}}
{{- define "ccm.classes" -}}
{{- $balancers := .Values.loadBalancers -}}
{{- list ($balancers.class | default "") | concat (empty $balancers.ignoreClassless | ternary (list "") list) | uniq | toJson -}}
{{- end }}

{{/*
How kube-vip is installed, as JSON: its `name`, and whether it `elects` a Node for each Service.
A change of either would restart the pods that hold the addresses, so a release keeps those that it has.
It also keeps `enable_service_security`, which RKE2's older charts set, since an address would otherwise open the Node's other ports.
A new release has one leader if a Service uses DHCP, since every Node would ask for an address of its own.
*/}}
{{- define "ccm.kubeVipSetup" -}}
{{- $setup := dict "name" ((include "ccm.provider" . | fromYaml).kubeVipName | default "kube-vip") "elects" true "isNew" true -}}
{{- if include "ccm.hasKubeVip" . -}}
{{- range $name := list $setup.name "kube-vip" | uniq -}}
{{- $found := lookup "apps/v1" "DaemonSet" $.Release.Namespace $name -}}
{{- if eq (dig "spec" "selector" "matchLabels" "app.kubernetes.io/instance" "" $found) $.Release.Name -}}
{{- $env := (first $found.spec.template.spec.containers).env | default list -}}
{{- $setup = dict "name" $name "elects" (has (dict "name" "svc_election" "value" "true") $env) -}}
{{- $_ := set $setup "isSecured" (has (dict "name" "enable_service_security" "value" "true") $env) -}}
{{- end -}}
{{- end -}}
{{- if $setup.isNew -}}
{{- $classes := include "ccm.classes" . | fromJsonArray -}}
{{- range (lookup "v1" "Service" "" "").items -}}
{{- if and (eq (dig "metadata" "annotations" "kube-vip.io/loadbalancerIPs" "" .) "0.0.0.0") (eq .spec.type "LoadBalancer") (has (.spec.loadBalancerClass | default "") $classes) -}}
{{- $_ := set $setup "elects" false -}}
{{- end -}}
{{- end -}}
{{- end -}}
{{- $env := (index .Values "kube-vip").env | default dict -}}
{{- if hasKey $env "svc_election" -}}
{{- $_ := set $setup "elects" (has (toString $env.svc_election | lower) (list "true" "t" "1")) -}}
{{- end -}}
{{- else -}}
{{- $_ := set $setup "elects" false -}}
{{- end -}}
{{- toJson $setup -}}
{{- end }}

{{/* Takes the image's tag, and whether kube-vip elects. A tag that is no version is left to the user. */}}
{{- define "ccm.validateKubeVip" -}}
{{- with regexFind "^v?[0-9]+\\.[0-9]+\\.[0-9]+" (first .) -}}
{{- if semverCompare "<0.9.0" . -}}
{{- fail (print "kube-vip " . " cannot bind an address with this chart's vip_subnet: remove kube-vip.image.tag, or keep your own kube-vip and set kube-vip.enabled=false") -}}
{{- else if and (last $) (semverCompare "<1.2.3" .) -}}
{{- fail (print "an election for each Service needs kube-vip v1.2.3 or later, not " . ": remove kube-vip.image.tag, or set kube-vip.env.svc_election=false") -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/*
With one leader, the names, selector and pod are those that the chart of Harvester's Go controller installs, field for
field: any difference would restart the pods that hold the addresses. So nothing is added to that pod unless a value asks.
*/}}
{{- define "ccm.kubeVip" -}}
{{- if include "ccm.hasKubeVip" . -}}
{{- $provider := include "ccm.provider" . | fromYaml -}}
{{- $vip := index .Values "kube-vip" -}}
{{- $setup := include "ccm.kubeVipSetup" . | fromJson -}}
{{- include "ccm.validateKubeVip" (list $vip.image.tag $setup.elects) -}}
{{- $name := toJson $setup.name -}}
{{- $env := merge (dict) ($provider.kubeVipEnv | default dict) -}}
{{- $envFrom := merge (dict) ($vip.envValueFrom | default dict) ($provider.kubeVipEnvValueFrom | default dict) -}}
{{- $affinity := $provider.kubeVipAffinity -}}
{{- with .Values.loadBalancers.class -}}
{{- $env = merge (dict "lb_class_name" . "lb_class_only" (toJson $.Values.loadBalancers.ignoreClassless)) $env -}}
{{- end -}}
{{- if ne $setup.name "kube-vip" -}}
{{- /* Another kube-vip on the same hosts has the default port and Lease. */ -}}
{{- $env = merge (dict "prometheus_server" ":2113" "svc_leasename" $setup.name) $env -}}
{{- end -}}
{{- if $setup.isSecured }}{{ $_ := set $env "enable_service_security" "true" }}{{ end -}}
{{- if $setup.elects -}}
{{- /* Under the policy Local, the Node of any pod must be able to announce, and must know its own name. */ -}}
{{- $_ := set $env "svc_election" "true" -}}
{{- $envFrom = merge $envFrom (dict "vip_nodename" (dict "fieldRef" (dict "fieldPath" "spec.nodeName"))) -}}
{{- $linux := dict "key" "kubernetes.io/os" "operator" "NotIn" "values" (list "windows") -}}
{{- $affinity = dict "nodeAffinity" (dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (list (dict "matchExpressions" (list $linux))))) -}}
{{- end -}}
{{- range $key, $value := $vip.env }}{{ $_ := set $env $key $value }}{{ end -}}
{{- $labels := dict "app.kubernetes.io/name" "kube-vip" "app.kubernetes.io/instance" .Release.Name | toJson -}}
{{- $namespace := toJson .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata: { name: {{ $name }}, namespace: {{ $namespace }}, labels: {{ $labels }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: {{ $name }}, labels: {{ $labels }} }
rules:
  - { apiGroups: [""], resources: [services], verbs: [get, list, watch, update] }
  - { apiGroups: [""], resources: [services/status], verbs: [update] }
  - { apiGroups: [""], resources: [endpoints], verbs: [get, list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch] }
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, update] }
  {{- /* Under that election the controller creates the Leases, so that kube-vip binds no address that it refuses. */}}
  {{- if not $setup.elects }}
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  {{- end }}
{{- if and $setup.elects (eq (toString $env.cp_enable) "true") }}
---
# For the Lease of the control plane's address.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: { name: {{ $name }}, namespace: {{ $namespace }}, labels: {{ $labels }} }
rules:
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: { name: {{ $name }}, namespace: {{ $namespace }}, labels: {{ $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }} }
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: {{ $name }}, labels: {{ $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }} }
subjects:
  - { kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }} }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: {{ $name }}, namespace: {{ $namespace }}, labels: {{ $labels }} }
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ merge (fromJson $labels) ($vip.extraLabels | default dict) | toJson }}
      annotations: {{ toJson $vip.podAnnotations }}
    spec:
      serviceAccountName: {{ $name }}
      priorityClassName: {{ toJson $vip.priorityClassName }}
      hostNetwork: true
      imagePullSecrets: {{ $vip.imagePullSecrets | default .Values.imagePullSecrets | toJson }}
      nodeSelector: {{ toJson $vip.nodeSelector }}
      tolerations: {{ $vip.tolerations | default (list (dict "operator" "Exists")) | toJson }}
      affinity: {{ $vip.affinity | default $affinity | default dict | toJson }}
      containers:
        - name: kube-vip
          image: {{ include "ccm.inRegistry" (list $provider.registry $vip.image.repository) | printf "%[2]s:%[1]s" $vip.image.tag | toJson }}
          imagePullPolicy: {{ toJson $vip.image.pullPolicy }}
          args: [manager]
          {{- if ($vip.podMonitor).enabled }}
          ports:
            - { name: monitoring, containerPort: {{ splitList ":" $env.prometheus_server | last | int }} }
          {{- end }}
          env:
            {{- with include "ccm.apiServerEnv" . }}{{ nindent 12 . }}{{ end }}
            {{- if and ($vip.config).address (eq (toString $env.cp_enable) "true") }}
            - { name: vip_address, value: {{ include "ccm.literal" $vip.config.address }} }
            {{- end }}
            {{- range $key, $value := $env }}
            - { name: {{ toJson $key }}, value: {{ include "ccm.literal" (kindIs "string" $value | ternary $value (toJson $value)) }} }
            {{- end }}
            {{- range $key, $source := $envFrom }}
            - { name: {{ toJson $key }}, valueFrom: {{ toJson $source }} }
            {{- end }}
          envFrom: {{ toJson $vip.envFrom }}
          resources: {{ toJson $vip.resources }}
          securityContext: {{ $vip.securityContext | default (dict "capabilities" (dict "add" (list "NET_ADMIN" "NET_RAW") "drop" (list "ALL"))) | toJson }}
{{- if ($vip.podMonitor).enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $namespace }}
  labels: {{ merge (fromJson $labels) $vip.podMonitor.labels | toJson }}
  annotations: {{ toJson $vip.podMonitor.annotations }}
spec:
  selector:
    matchLabels: {{ $labels }}
  podMetricsEndpoints: [{ port: monitoring }]
{{- end }}
{{- end -}}
{{- end }}
