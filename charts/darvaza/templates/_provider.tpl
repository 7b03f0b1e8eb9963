{{- define "ccm.provider" -}}
{{- with .Values.darvaza }}
cloudConfig: {{ toYaml . | toJson }}
{{- end }}
{{- if .Values.loadBalancers.enabled }}
systemRules:
  # The ConfigMap of kept addresses.
  - { apiGroups: [""], resources: [configmaps], verbs: [create] }
  - { apiGroups: [""], resources: [configmaps], verbs: [list, watch, patch], resourceNames: [ccm-darvaza-addresses] }
alerts:
  - alert: CloudControllerPoolNearlyFull
    expr: max by (pool, family) (ccm_pool_addresses_used{SERIES} / ccm_pool_addresses{SERIES}) > 0.9
    for: 15m
    labels: { severity: warning }
    annotations:
      summary: Over 90% of an address pool is in use. Add addresses to the cloud-config.
{{- end }}
{{- if include "ccm.hasKubeVip" . }}
{{- $announce := .Values.announce }}
args: [--wait-for-kube-vip]
kubeVipEnvValueFrom:
  vip_nodename: { fieldRef: { fieldPath: spec.nodeName } }
kubeVipEnv:
  svc_enable: "true"
  prometheus_server: ":2112"
  vip_subnet: 32,128
  {{- with .Values.loadBalancers.class }}
  lb_class_name: {{ toJson . }}
  lb_class_only: {{ toJson $.Values.loadBalancers.ignoreClassless | toJson }}
  {{- end }}
  {{- if eq $announce.mode "arp" }}
  vip_arp: "true"
  vip_interface: {{ toJson $announce.interface }}
  # kube-vip's own 15 s would be most of the time that a dead Node's addresses stay silent.
  vip_leaseduration: "5"
  vip_renewdeadline: "3"
  vip_retryperiod: "1"
  {{- else }}
  {{- if not (and $announce.bgp.peers $announce.interface) }}
  {{- fail "announce.mode is bgp: also set announce.bgp.peers and announce.interface" }}
  {{- end }}
  bgp_enable: "true"
  vip_interface: lo
  bgp_routerinterface: {{ toJson $announce.interface }}
  bgp_as: {{ int64 $announce.bgp.asn | toString | toJson }}
  bgp_peers: {{ join "," $announce.bgp.peers | toJson }}
  {{- end }}
{{- end }}
{{- end }}
