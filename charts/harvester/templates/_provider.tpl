{{- define "ccm.provider" -}}
# The Go controller's chart has this name and the same selector, so `helm upgrade` replaces it in place.
name: harvester-cloud-provider
missing: pass --set-file cloudConfig.content=KUBECONFIG
hostFile: {{ .Values.cloudConfigPath | default .Values.cloudConfig.hostPath | toJson }}
clusterName: {{ toJson .Values.global.cattle.clusterName }}
registry: {{ toJson .Values.global.cattle.systemDefaultRegistry }}
{{- if hasKey .Values "replicasCount" }}
replicas: {{ int .Values.replicasCount }}
{{- end }}
args:
  {{- with .Values.harvester.managementNetwork }}
  - {{ print "--management-network=" . | toJson }}
  {{- end }}
  {{- with .Values.harvester.nodeIpCidr }}
  - {{ print "--node-ip-cidr=" . | toJson }}
  {{- end }}
kubeVipEnv:
  svc_election: "false"
kubeVipAffinity:
  nodeAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      nodeSelectorTerms:
        - matchExpressions: [{ key: node-role.kubernetes.io/controlplane, operator: Exists }]
        - matchExpressions: [{ key: node-role.kubernetes.io/control-plane, operator: Exists }]
systemRules:
  # The ConfigMap that says which interface is on which network.
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], verbs: [list, watch, update], resourceNames: [harvester-nad-mapping] }
{{- end }}
