{{- define "ccm.provider" -}}
{{- with .Values.darvaza }}
cloudConfig: {{ toYaml . | toJson }}
{{- end }}
{{- if .Values.loadBalancers.enabled }}
clusterRules:
  # An annotation on the Service hands its address to kube-vip.
  - { apiGroups: [""], resources: [services], verbs: [patch] }
{{- end }}
{{- end }}
