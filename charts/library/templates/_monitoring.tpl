{{/* What selects this release's series: the Prometheus Operator names the job after the Service. */}}
{{- define "ccm.series" -}}
job={{ print (include "ccm.name" .) "-metrics" | toJson }},namespace={{ toJson .Release.Namespace }}
{{- end }}

{{- define "ccm.serviceMonitor" -}}
{{- if .Values.metrics.serviceMonitor.enabled -}}
apiVersion: v1
kind: Service
{{ include "ccm.metadata" (dict "root" . "suffix" "-metrics") }}
spec:
  clusterIP: None
  selector:
    {{- include "ccm.selector" . | nindent 4 }}
  ports:
    - { name: https, port: {{ int .Values.securePort }}, targetPort: https }
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "ccm.metadata" (dict "root" . "labels" .Values.metrics.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels:
      {{- include "ccm.selector" . | nindent 6 }}
  endpoints:
    - port: https
      scheme: https
      bearerTokenFile: /var/run/secrets/kubernetes.io/serviceaccount/token
      # The controller signs its own certificate, as Kubernetes' controller manager does.
      tlsConfig: { insecureSkipVerify: true }
{{- end -}}
{{- end }}

{{- define "ccm.alerts" -}}
{{- if .Values.metrics.alerts.enabled -}}
{{- $ours := include "ccm.series" . -}}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "ccm.metadata" (dict "root" . "labels" .Values.metrics.alerts.labels) }}
spec:
  groups:
    - name: cloud-controller-manager
      rules:
        - alert: CloudControllerHasNoLeader
          expr: absent(leader_election_master_status{ {{- $ours -}} } == 1)
          for: 5m
          labels: { severity: critical }
          annotations:
            summary: No replica leads, so new Nodes stay tainted and load balancers go stale.
        - alert: CloudControllerServicesPending
          expr: max(ccm_services_pending{ {{- $ours -}} }) > 0
          for: 15m
          labels: { severity: warning }
          annotations:
            summary: A Service has no load balancer yet. Its LoadBalancerReady condition says why.
        - alert: CloudControllerOrphans
          expr: max(ccm_orphans{ {{- $ours }},kind="marked"}) > 0
          for: 1h
          labels: { severity: warning }
          annotations:
            summary: The cloud holds resources of Services that are gone. The cleanup command lists them.
        - alert: CloudControllerCloudCallsFail
          expr: >-
            sum(rate(ccm_cloud_requests_total{ {{- $ours }},code!~"2..|404|409"}[15m]))
            / sum(rate(ccm_cloud_requests_total{ {{- $ours -}} }[15m])) > 0.25
          for: 15m
          labels: { severity: warning }
          annotations:
            summary: Over a quarter of the calls to the cloud fail. The check command names the cause.
        - alert: CloudControllerReconcilesFail
          expr: sum by (controller) (rate(ccm_reconcile_total{ {{- $ours }},result!~"ok|waiting"}[15m])) > 0
          for: 30m
          labels: { severity: warning }
          annotations:
            summary: A Node or Service keeps failing. Its Warning events say why.
        - alert: CloudControllerConfigRefused
          expr: sum(increase(ccm_config_reloads_total{ {{- $ours }},result!="applied"}[1h])) > 0
          labels: { severity: warning }
          annotations:
            summary: A changed cloud-config was refused and the last good one is in use. The log says why.
        - alert: CloudControllerKeepsNodes
          expr: sum by (result) (increase(ccm_node_deletions_total{ {{- $ours }},result!="deleted"}[15m])) > 0
          labels: { severity: warning }
          annotations:
            summary: The cloud says that a machine is gone, but its Node was not deleted. The Node's events say why.
        {{- range (include "ccm.provider" . | fromYaml).alerts }}
        - {{ toJson . | replace "SERIES" (toJson $ours | trimPrefix "\"" | trimSuffix "\"") }}
        {{- end }}
{{- end -}}
{{- end }}
