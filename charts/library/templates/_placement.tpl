{{/* How many Nodes match the node selector. 0 also when there is no cluster to ask, as under `helm template`. */}}
{{- define "ccm.hosts" -}}
{{- $hosts := 0 -}}
{{- range $node := (lookup "v1" "Node" "" "").items -}}
{{- $matches := true -}}
{{- range $label, $value := $.Values.nodeSelector -}}
{{- $matches = and $matches (eq (dig "metadata" "labels" $label "" $node) $value) -}}
{{- end -}}
{{- if $matches }}{{ $hosts = add1 $hosts }}{{ end -}}
{{- end -}}
{{- $hosts -}}
{{- end }}

{{/* Each replica holds a host port, so on a single host a second one would stay Pending and fail `--wait`. */}}
{{- define "ccm.replicas" -}}
{{- $wanted := dig "replicas" .Values.replicaCount (include "ccm.provider" . | fromYaml) | toString -}}
{{- if ne $wanted "auto" -}}
{{- $wanted -}}
{{- else -}}
{{- eq (include "ccm.hosts" .) "1" | ternary 1 2 -}}
{{- end -}}
{{- end }}

{{- define "ccm.strategy" -}}
{{- $hosts := include "ccm.hosts" . | int -}}
{{- $allRun := or (eq $hosts 0) (ge $hosts (include "ccm.replicas" . | int)) -}}
type: RollingUpdate
rollingUpdate:
  # The old pod holds the host port, so a surge pod might never start.
  maxSurge: 0
  # A replica with no host counts as unavailable, and would stall an update that goes one by one.
  maxUnavailable: {{ ternary "1" "100%" $allRun }}
{{- end }}

{{- define "ccm.affinity" -}}
nodeAffinity:
  # Preferred, because a cluster with a hosted control plane has no such Node.
  preferredDuringSchedulingIgnoredDuringExecution:
    {{- range list "control-plane" "controlplane" }}
    - weight: 100
      preference:
        matchExpressions:
          - { key: node-role.kubernetes.io/{{ . }}, operator: Exists }
    {{- end }}
podAntiAffinity:
  requiredDuringSchedulingIgnoredDuringExecution:
    - topologyKey: kubernetes.io/hostname
      labelSelector:
        matchLabels:
          {{- include "ccm.selector" . | nindent 10 }}
{{- end }}

{{- define "ccm.tolerations" -}}
# The first toleration that matches a taint counts, so the bounded one comes first.
- { key: node.kubernetes.io/unreachable, operator: Exists, effect: NoExecute, tolerationSeconds: 120 }
- { operator: Exists }
{{- end }}

{{- define "ccm.disruptionBudget" -}}
{{- if .Values.podDisruptionBudget.enabled -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
{{ include "ccm.metadata" (dict "root" .) }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "ccm.selector" . | nindent 6 }}
{{- end -}}
{{- end }}
