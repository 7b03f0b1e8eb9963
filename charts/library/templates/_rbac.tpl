{{/* The controller's identity, with only the rights that the enabled controllers use. */}}
{{- define "ccm.rbac" -}}
{{- $provider := include "ccm.provider" . | fromYaml -}}
apiVersion: v1
kind: ServiceAccount
{{ include "ccm.metadata" (dict "root" .) }}
  {{- with (.Values.serviceAccount).annotations }}
  annotations: {{ toJson . }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
{{ include "ccm.metadata" (dict "root" . "namespace" "") }}
rules:
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [events], verbs: [create, patch] }
  # To ask who may read the metrics.
  - { apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create] }
  - { apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create] }
  {{- if .Values.nodes.enabled }}
  - { apiGroups: [""], resources: [nodes], verbs: [patch, delete] }
  - { apiGroups: [""], resources: [nodes/status], verbs: [patch] }
  {{- end }}
  {{- if .Values.loadBalancers.enabled }}
  - { apiGroups: [""], resources: [services], verbs: [list, watch] }
  # Annotations are written through the status too, so the controller cannot change a Service's spec.
  - { apiGroups: [""], resources: [services/status], verbs: [patch] }
  {{- if or .Values.loadBalancers.drainCordonedNodes .Values.loadBalancers.followEndpoints .Values.loadBalancers.watchEndpoints (include "ccm.hasKubeVip" .) }}
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch] }
  {{- end }}
  {{- if dig "readinessGate" true .Values.loadBalancers }}
  - { apiGroups: [""], resources: [pods], verbs: [list, watch] }
  - { apiGroups: [""], resources: [pods/status], verbs: [patch] }
  {{- end }}
  {{- end }}
  {{- if (include "ccm.kubeVipSetup" . | fromJson).elects }}
  # kube-vip elects a Node for each address on a Lease in the Service's namespace.
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, patch, delete] }
  {{- end }}
  {{- if (.Values.routes).clusterCidr }}
  - { apiGroups: [""], resources: [nodes/status], verbs: [patch] }
  # The cluster's ID, which marks its routes, is that of a Service.
  - { apiGroups: [""], resources: [services], verbs: [list, watch] }
  {{- end }}
  {{- range (.Values.rbac).extraRules }}
  - {{ toJson . }}
  {{- end }}
---
{{ include "ccm.binding" (dict "root" . "kind" "ClusterRole" "namespace" "") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
{{ include "ccm.metadata" (dict "root" . "namespace" "kube-system") }}
rules:
  # RBAC cannot limit `create` to a name.
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, update], resourceNames: [{{ $provider.leaseName | default .Values.leaseName | toJson }}] }
  {{- range $provider.systemRules }}
  - {{ toJson . }}
  {{- end }}
---
{{ include "ccm.binding" (dict "root" . "kind" "Role" "namespace" "kube-system") }}
{{- end }}

{{- define "ccm.binding" -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ .kind }}Binding
{{ include "ccm.metadata" . }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ .kind }}
  name: {{ include "ccm.name" .root | toJson }}
subjects:
  - kind: ServiceAccount
    name: {{ include "ccm.name" .root | toJson }}
    namespace: {{ toJson .root.Release.Namespace }}
{{- end }}
