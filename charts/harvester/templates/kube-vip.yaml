{{- /* Harvester only reserves an address; kube-vip announces it. Names and selector are those that the Go controller's chart installs. */ -}}
{{- $vip := index .Values "kube-vip" -}}
{{- if and $vip.enabled .Values.loadBalancers.enabled -}}
{{- $labels := dict "app.kubernetes.io/name" "kube-vip" "app.kubernetes.io/instance" .Release.Name | toJson -}}
{{- $namespace := toJson .Release.Namespace -}}
apiVersion: v1
kind: ServiceAccount
metadata: { name: kube-vip, namespace: {{ $namespace }}, labels: {{ $labels }} }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: { name: kube-vip, labels: {{ $labels }} }
rules:
  - { apiGroups: [""], resources: [services], verbs: [get, list, watch, update] }
  - { apiGroups: [""], resources: [services/status], verbs: [update] }
  - { apiGroups: [""], resources: [endpoints], verbs: [get, list, watch] }
  - { apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [get, list, watch] }
  - { apiGroups: [""], resources: [nodes], verbs: [get, list, watch, patch] }
  - { apiGroups: [""], resources: [pods], verbs: [list] }
  - { apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update] }
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: { name: kube-vip, labels: {{ $labels }} }
roleRef: { apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: kube-vip }
subjects:
  - { kind: ServiceAccount, name: kube-vip, namespace: {{ $namespace }} }
---
apiVersion: apps/v1
kind: DaemonSet
metadata: { name: kube-vip, namespace: {{ $namespace }}, labels: {{ $labels }} }
spec:
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
    spec:
      serviceAccountName: kube-vip
      priorityClassName: system-node-critical
      hostNetwork: true
      dnsPolicy: Default
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      nodeSelector: {{ toJson $vip.nodeSelector }}
      tolerations: {{ $vip.tolerations | default (list (dict "operator" "Exists")) | toJson }}
      affinity:
        {{- with $vip.affinity }}
        {{- toJson . | nindent 8 }}
        {{- else }}
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions: [{ key: node-role.kubernetes.io/control-plane, operator: Exists }]
              - matchExpressions: [{ key: node-role.kubernetes.io/controlplane, operator: Exists }]
        {{- end }}
      containers:
        - name: kube-vip
          image: {{ list .Values.global.cattle.systemDefaultRegistry (print $vip.image.repository ":" $vip.image.tag) | compact | join "/" | toJson }}
          imagePullPolicy: {{ toJson $vip.image.pullPolicy }}
          args: [manager]
          env:
            {{- with include "ccm.apiServerEnv" . }}{{ nindent 12 . }}{{ end }}
            {{- range $name, $value := $vip.env }}
            - { name: {{ toJson $name }}, value: {{ include "ccm.literal" (kindIs "string" $value | ternary $value (toJson $value)) }} }
            {{- end }}
          resources: {{ toJson $vip.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL], add: [NET_ADMIN, NET_RAW] }
{{- end }}
