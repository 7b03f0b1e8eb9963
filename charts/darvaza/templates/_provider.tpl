{{- define "ccm.provider" -}}
{{- $name := .Values.nameOverride | default .Chart.Name }}
{{- /* Releases up to 0.2.0 had the Lease and the port of a cloud's controller. With another Lease, an upgrade would have two leaders. */}}
{{- range dig "spec" "template" "spec" "containers" list (lookup "apps/v1" "Deployment" .Release.Namespace $name) }}
{{- if and (eq $.Values.leaseName "ccm-darvaza") (has "--leader-elect-resource-name=cloud-controller-manager" (.args | default list)) }}
leaseName: cloud-controller-manager
{{- end }}
{{- if and (eq (int $.Values.securePort) 10268) (has "--secure-port=10258" (.args | default list)) }}
securePort: 10258
{{- end }}
{{- end }}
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
kubeVipNeedsNoLeader: {{ eq $announce.mode "bgp" }}
kubeVipTakesRequests: true
kubeVipName: {{ print $name "-kube-vip" | toJson }}
kubeVipEnvValueFrom:
  vip_nodename: { fieldRef: { fieldPath: spec.nodeName } }
kubeVipEnv:
  svc_enable: "true"
  prometheus_server: ":2112"
  vip_subnet: 32,128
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
